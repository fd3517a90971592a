"""How rows map to Redis keys. ops/redis/layout.h is the same interface on the op's side."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from graphedit.core.names import VersionKeys
from graphedit.core.tables import Bytes, Chunk, Ids, Location, Mask, StoredTable, Table, TableReader
from graphedit.store.redis.client import Client
from graphedit.store.redis.fence import Write


class Held(NamedTuple):
    """What Redis has for some rows. `rows` counts only where the length is right."""

    lengths: Ids  # -1 for a row that is missing.
    rows: Bytes

    def differs_from(self, wanted: Bytes) -> Mask:
        return np.asarray((self.lengths != wanted.shape[1]) | (self.rows != wanted).any(axis=1))


class Layout(Protocol):
    """Everything that depends on it. Rows come in chunks, already in their stored format."""

    name: str
    mends_single_rows: bool  # Otherwise `writes` needs all of a table's rows.

    def place(self, digest: str, table: StoredTable, members: Bytes | None) -> StoredTable:
        """The table with whatever the manifest must record to find its keys."""

    def locate(self, keys: VersionKeys, digest: str, table: StoredTable) -> Location:
        """Where that version keeps the table's own rows."""

    def memory(self, at: Location, table: StoredTable) -> tuple[int, int]:
        """The number of keys, and the bytes that Redis 7 takes for them."""

    def writes(self, at: Location, chunks: Iterable[Chunk]) -> Iterator[Write]:
        """The keys and values that hold all of a table's own rows."""

    def read(self, client: Client, at: Location, chunk: Chunk) -> Held:
        """What Redis holds for each of these rows."""

    def count(self, client: Client, at: Location, chunks: Iterable[Chunk]) -> int:
        """How many of these rows Redis holds. The chunks carry no values."""

    def describe(self, at: Location, chunk: Chunk) -> list[str]:
        """The keys of these rows, for messages."""

    def foreign_key(
        self, client: Client, keys: VersionKeys, tables: Sequence[Table], reader: TableReader
    ) -> str | None:
        """A key that the version would overwrite, although nobody has claimed it."""

    def stored_keys(
        self, client: Client, keys: VersionKeys, tables: Sequence[StoredTable]
    ) -> Iterator[bytes]:
        """Every key in which the version may hold rows."""

    def covers(self, keys: VersionKeys, tables: Sequence[StoredTable]) -> Callable[[bytes], bool]:
        """Tells whether `stored_keys` would find a key."""

"""The layout with a key for each row: `<stem>_<table id>_<row id>`."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from graphedit.core.errors import GraphEditError
from graphedit.core.names import VersionKeys
from graphedit.core.options import KEYS
from graphedit.core.tables import Bytes, Chunk, Location, StoredTable, Table, TableReader
from graphedit.store.redis.client import Client
from graphedit.store.redis.fence import Write
from graphedit.store.redis.memory import key_bytes
from graphedit.store.rows.layout import Held

_ROW = re.compile(rb"(.*)_(0|[1-9]\d{0,18})_(0|-?[1-9]\d{0,18})")


def row_prefix(keys: VersionKeys, table_id: int) -> str:
    return f"{keys.stem}_{table_id}_"


def parse_row(keys: VersionKeys, key: bytes) -> tuple[int, int] | None:
    """The table id and row id, if this is one of the version's row keys."""
    found = _ROW.fullmatch(key)
    if not found or found[1] != keys.stem.encode() or not -(2**63) <= int(found[3]) < 2**63:
        return None
    return int(found[2]), int(found[3])


def _scan(client: Client, keys: VersionKeys) -> Iterator[tuple[bytes, int]]:
    """Row keys with their table ids. The pattern alone would also find version 1_2 for 1."""
    pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", keys.stem) + "_*"
    return ((key, row[0]) for key in client.scan(pattern) if (row := parse_row(keys, key)))


def held_keys(client: Client, wanted: Write) -> Held:
    """The whole values of some keys."""
    values, width = client.get_rows(wanted.prefix, wanted.ids), wanted.values.shape[1]
    lengths = np.array([-1 if value is None else len(value) for value in values], np.int64)
    stored = b"".join(value for value in values if value and len(value) == width)
    rows = np.zeros_like(wanted.values)
    rows[lengths == width] = np.frombuffer(stored, np.uint8).reshape(-1, width)
    return Held(lengths, rows)


class KeysLayout:
    """See `Layout`. EasyRec writes the same keys, so one may belong to somebody else."""

    name = KEYS
    mends_single_rows = True

    def place(self, digest: str, table: StoredTable, members: Bytes | None) -> StoredTable:
        return table

    def locate(self, keys: VersionKeys, digest: str, table: StoredTable) -> Location:
        return Location(row_prefix(keys, table.id), keys.digest_key, digest)

    def memory(self, at: Location, table: StoredTable) -> tuple[int, int]:
        digits = 19 if table.hashed else len(str(table.shape[0] // 2))
        each = key_bytes(len(at.key_prefix) + digits, table.row_bytes)
        return table.own_rows, table.own_rows * each

    def writes(self, at: Location, chunks: Iterable[Chunk]) -> Iterator[Write]:
        return (Write(at.key_prefix, chunk.ids, chunk.rows) for chunk in chunks)

    def read(self, client: Client, at: Location, chunk: Chunk) -> Held:
        return held_keys(client, Write(at.key_prefix, chunk.ids, chunk.rows))

    def count(self, client: Client, at: Location, chunks: Iterable[Chunk]) -> int:
        return sum(client.count_rows(at.key_prefix, chunk.ids) for chunk in chunks)

    def describe(self, at: Location, chunk: Chunk) -> list[str]:
        return [f"{at.key_prefix}{row}" for row in chunk.ids]

    def foreign_key(
        self, client: Client, keys: VersionKeys, tables: Sequence[Table], reader: TableReader
    ) -> str | None:
        """Scans Redis or asks for each of our keys, whichever is less work."""
        sizes = client.ask_primaries("DBSIZE")
        if sizes and sum(sizes.values()) < sum(table.rows for table in tables):
            with contextlib.suppress(GraphEditError):  # SCAN may be blocked.
                return next((key.decode() for key, _ in _scan(client, keys)), None)
        for table in tables:
            prefix = row_prefix(keys, table.id)
            if any(client.count_rows(prefix, chunk.ids) for chunk in reader.id_chunks(table)):
                return f"{prefix}*"
        return None

    def stored_keys(
        self, client: Client, keys: VersionKeys, tables: Sequence[StoredTable]
    ) -> Iterator[bytes]:
        """Plain ranges need no SCAN, which proxies lack and which misses keys during a reshard."""
        for table in tables:
            prefix, rows = row_prefix(keys, table.id).encode(), table.shape[0]
            yield from (b"%b%d" % (prefix, row) for row in range(0 if table.hashed else rows))
        if not (hashed := {table.id for table in tables if table.hashed}):
            return
        if client.ask_primaries("SCAN", 0, "COUNT", 1) is None:
            raise GraphEditError(
                f"version {keys.version} has hash tables, whose keys only SCAN can find, and "
                f"{client.name} does not allow it. Use a user that may SCAN, without a proxy"
            )
        yield from (key for key, table_id in _scan(client, keys) if table_id in hashed)

    def covers(self, keys: VersionKeys, tables: Sequence[StoredTable]) -> Callable[[bytes], bool]:
        by_id = {table.id: table for table in tables}

        def is_covered(key: bytes) -> bool:
            table_id, row = parse_row(keys, key) or (-1, 0)
            return bool((t := by_id.get(table_id)) and (t.hashed or 0 <= row < t.shape[0]))

        return is_covered

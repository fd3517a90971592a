"""Where a vocabulary's keys and values come from, and how they are hashed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from graphedit.core.errors import GraphEditError

if TYPE_CHECKING:
    import pyarrow as pa

SLOTS = 4  # Entries in a bucket.
LINE_NUMBER, WHOLE_LINE = -1, -2  # TensorFlow's marks in place of a column's number.
EntryChunk = tuple["pa.Array", "pa.Array"]  # Keys and values. Strings are large_binary.


class UnusableEntriesError(GraphEditError):
    """The entries cannot be read as TensorFlow would. The text is the reason why they stay."""


@dataclass(frozen=True)
class GraphColumn:
    """Values that the graph holds or counts. `read` gives those from a start to a stop."""

    count: int
    identity: str
    read: Callable[[int, int], Any] = field(compare=False)
    stored_bytes: int = 0


@dataclass(frozen=True)
class CheckpointColumn:
    """One tensor of the checkpoint."""

    key: str


@dataclass(frozen=True)
class TextFile:
    """An asset with an entry on each line, under the options of TextFileInitializer."""

    name: str  # Within the model's folder.
    key_column: int
    value_column: int
    delimiter: bytes
    lines: int  # -1 for all.
    offset: int


@dataclass(frozen=True)
class Entries:
    """A file, or else keys with their values. Keys without values are numbered from 0."""

    key_dtype: str
    value_dtype: str
    file: TextFile | None = None
    keys: GraphColumn | CheckpointColumn | None = None
    values: GraphColumn | CheckpointColumn | None = None
    markers: tuple[int | bytes, ...] = ()  # Keys that mark a dense hash table's unused buckets.


EntryReader = Callable[[Entries], Iterator[EntryChunk]]


@dataclass(frozen=True)
class Hashing:
    """What it takes to find a key among a vocabulary's buckets."""

    entries: int
    seed: int
    key: str  # For hashing strings, in hex. Empty for integer keys, which are stored as they are.

    @property
    def key_bytes(self) -> int:
        return 16 if self.key else 8

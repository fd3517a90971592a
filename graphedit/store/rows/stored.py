"""A version's rows: where each belongs, and how Redis compares with the export."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphedit.core.names import VersionKeys
from graphedit.core.progress import progress
from graphedit.core.reports import TableCheck
from graphedit.core.tables import (
    Bytes,
    Chunk,
    Location,
    Mask,
    Placement,
    StoredTable,
    Table,
    TableReader,
)
from graphedit.store.redis.client import Client
from graphedit.store.rows.layout import Layout

_EXAMPLES = 5


@dataclass(frozen=True)
class VersionRows:
    """The tables of one version, with their values at hand, and no connection of its own."""

    keys: VersionKeys
    digest: str
    layout: Layout
    tables: Sequence[Table]
    reader: TableReader
    # In a delta, by table name: the base's table, and a bit for each row that differs from it.
    shared: Mapping[str, tuple[Location, Bytes]] = field(default_factory=dict)

    @functools.cached_property
    def stored(self) -> list[StoredTable]:
        """As the manifest lists them."""
        counts = {n: int.from_bytes(b, "little").bit_count() for n, (_, b) in self.shared.items()}
        return [StoredTable.of(table, counts.get(table.name, table.rows)) for table in self.tables]

    @functools.cached_property
    def placements(self) -> dict[str, Placement]:
        own = {t.name: self.layout.locate(self.keys, self.digest, t) for t in self.stored}
        return {name: Placement(at, *self.shared.get(name, ())) for name, at in own.items()}

    def memory(self) -> list[tuple[int, int]]:
        """For each table, its own keys and their bytes in Redis."""
        return [self.layout.memory(self.placements[t.name].own, t) for t in self.stored]

    def chunks(self, table: Table) -> Iterator[Chunk]:
        return (table.encode(chunk) for chunk in self.reader.chunks(table) if len(chunk.ids))

    def part(self, table: Table, chunk: Chunk, own: bool = True) -> Chunk:
        """The rows that the version holds itself, or else those that it leaves to its base."""
        if (bits := self.placements[table.name].changed) is None:
            return chunk if own else chunk.take(slice(0))
        return chunk.take(bits[chunk.places >> 3] >> (chunk.places & 7) & 1 == own)

    def count_absent(self, client: Client) -> list[int]:
        """For each table, its own rows that Redis lacks."""
        counts = []
        for table, stored in zip(self.tables, self.stored, strict=True):
            chunks = (self.part(table, chunk) for chunk in self.reader.id_chunks(table))
            present = self.layout.count(client, self.placements[table.name].own, chunks)
            counts.append(stored.own_rows - present)
        return counts

    def differences(self, client: Client, at: Location, chunk: Chunk) -> tuple[Mask, Mask]:
        """Which of the rows Redis lacks, and which it lacks or holds otherwise."""
        values, width = self.layout.read(client, at, chunk), chunk.rows.shape[1]
        lengths = np.array([-1 if value is None else len(value) for value in values], np.int64)
        stored = b"".join(value for value in values if value and len(value) == width)
        fits, wrong = lengths == width, lengths != width
        wrong[fits] = (np.frombuffer(stored, np.uint8).reshape(-1, width) != chunk.rows[fits]).any(
            1
        )
        return lengths < 0, wrong

    def check(
        self, client: Client, only: Mapping[str, Sequence[int]] | None = None
    ) -> list[TableCheck]:
        """Reads every row, or `only` these of each table, from where the op would."""
        results = [TableCheck(table.name, table.rows) for table in self.tables]
        with progress("checking", sum(table.rows for table in self.tables)) as advance:
            for table, result in zip(self.tables, results, strict=True):
                placement = self.placements[table.name]
                for chunk in self.chunks(table):
                    advance(len(chunk.ids))
                    if only is not None:
                        chunk = chunk.take(np.isin(chunk.ids, only.get(table.name, [])))
                    for at in filter(None, (placement.own, placement.base)):
                        part = self.part(table, chunk, own=at is placement.own)
                        missing, wrong = self.differences(client, at, part)
                        result.missing += int(missing.sum())
                        result.differing += int((wrong & ~missing).sum())
                        first = np.flatnonzero(wrong)[: _EXAMPLES - len(result.examples)]
                        result.examples += self.layout.describe(at, part.take(first))
        return results

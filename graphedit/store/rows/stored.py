"""A version's rows: where each belongs, and how Redis compares with the export."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphedit.core.names import VersionKeys
from graphedit.core.options import KEYS, PACKED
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
from graphedit.store.rows.keys import KeysLayout
from graphedit.store.rows.layout import Layout
from graphedit.store.rows.packed import PackedLayout

LAYOUTS: dict[str, Layout] = {KEYS: KeysLayout(), PACKED: PackedLayout()}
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
    numbering: str = ""  # A hash of how a delta has numbered its hash tables' rows.

    @functools.cached_property
    def stored(self) -> list[StoredTable]:
        """As the manifest lists them."""
        found = []
        for table in self.tables:
            bits = self._members(table.name)
            count = table.rows if bits is None else int.from_bytes(bits, "little").bit_count()
            stored = StoredTable.of(table, count)
            found.append(self.layout.place(self.digest + self.numbering, stored, bits))
        return found

    @functools.cached_property
    def placements(self) -> dict[str, Placement]:
        found = {}
        for table in self.stored:
            base, bits = self.shared.get(table.name, (None, None))
            own = self.layout.locate(self.keys, self.digest, table)
            found[table.name] = Placement(dataclasses.replace(own, members=bits), base)
        return found

    def _members(self, name: str) -> Bytes | None:
        return self.shared[name][1] if name in self.shared else None

    def memory(self) -> list[tuple[int, int]]:
        """For each table, its own keys and their bytes in Redis."""
        return [self.layout.memory(self.placements[t.name].own, t) for t in self.stored]

    def chunks(self, table: Table) -> Iterator[Chunk]:
        return (table.encode(chunk) for chunk in self.reader.chunks(table) if len(chunk.ids))

    def part(self, table: Table, chunk: Chunk, own: bool = True) -> Chunk:
        """The rows that the version holds itself, or else those that it leaves to its base."""
        if (bits := self._members(table.name)) is None:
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
        held = self.layout.read(client, at, chunk)
        return held.lengths < 0, held.differs_from(chunk.rows)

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

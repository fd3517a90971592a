"""A version's rows: where each belongs, and how Redis compares with the export."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphedit.core.checksums import ListedTable, add_rows, rows_per_range
from graphedit.core.errors import GraphEditError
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
from graphedit.store.redis.fence import Write
from graphedit.store.rows.keys import KeysLayout, held_keys
from graphedit.store.rows.layout import Layout
from graphedit.store.rows.packed import PackedLayout
from graphedit.store.rows.writer import in_batches

LAYOUTS: dict[str, Layout] = {KEYS: KeysLayout(), PACKED: PackedLayout()}
EXAMPLES = 5


class UnusableBaseError(GraphEditError):
    """A delta's base is absent, unfinished or damaged."""


def damaged_base(client: Client, table: Table, base: Location) -> UnusableBaseError:
    return UnusableBaseError(
        f"the base version's blocks of table {table.name!r} are missing or damaged in "
        f"{client.name}. Run `graphedit upload` with the base's own export first, that of version "
        f"{base.digest_key.removesuffix(':digest')}, or copy this version with --from_redis_url"
    )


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
    base_tables: Mapping[str, StoredTable] = field(default_factory=dict)  # Those that are shared.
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

    @functools.cached_property
    def listed(self) -> list[ListedTable]:
        """With the checksums of their rows. It takes a pass, which also finds a damaged export."""
        found = []
        for table, stored in zip(self.tables, self.stored, strict=True):
            bits, step = self._members(table.name), rows_per_range(stored)
            count = table.rows if bits is None else 8 * len(bits)
            sums = np.zeros((2, -(-count // step)), np.uint64)
            used = np.zeros(count, bool) if table.index and bits is not None else None
            for chunk in self.chunks(table):
                add_rows(sums[0], step, self.part(table, chunk))
                add_rows(sums[1], step, self.part(table, chunk, own=False))
                if used is not None:
                    used[chunk.places] = True
            found.append(
                ListedTable(
                    stored,
                    self.base_tables.get(table.name),
                    step,
                    sums,
                    None if used is None else np.packbits(used, bitorder="little"),
                    table.hash_keys.key if table.hash_keys else None,
                    table.index.name if table.index else None,
                )
            )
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

    def faulty(self, client: Client, writes: Iterator[Write]) -> Iterator[Write]:
        """Without the keys that Redis holds already, byte for byte."""
        for batch, _ in in_batches(writes):
            for write in batch:
                wrong = held_keys(client, write).differs_from(write.values)
                yield Write(write.prefix, write.ids[wrong], write.values[wrong])

    def base_repairs(self, client: Client) -> Iterator[Write]:
        """An unchanged row has the same bytes in this original as in the base's."""
        for table in self.tables:
            if not (base := self.placements[table.name].base):
                continue
            shared = (self.part(table, chunk, own=False) for chunk in self.chunks(table))
            if self.layout.mends_single_rows:
                yield from self.faulty(client, self.layout.writes(base, shared))
            elif any(self.differences(client, base, chunk)[1].any() for chunk in shared):
                raise damaged_base(client, table, base)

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
                        first = np.flatnonzero(wrong)[: EXAMPLES - len(result.examples)]
                        result.examples += self.layout.describe(at, part.take(first))
        return results

"""A version's rows as its folder lists them: checked, read and copied without the export."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphedit.core.checksums import ListedTable, add_rows
from graphedit.core.entries import Entries, EntryChunk
from graphedit.core.errors import GraphEditError
from graphedit.core.progress import progress
from graphedit.core.reports import TableCheck
from graphedit.core.tables import Bytes, Chunk, Ids, Location, Mask, StoredTable, Table
from graphedit.store.redis.client import Client
from graphedit.store.redis.fence import Write
from graphedit.store.rows.layout import Held
from graphedit.store.rows.packed import blocks_of
from graphedit.store.rows.stored import EXAMPLES, VersionRows

_MOST_ROWS, _MOST_BYTES = 1 << 15, 4 << 20  # Read at once.


def byte_table(stored: StoredTable) -> Table:
    """Its rows are bytes that are already in their stored format."""
    return Table(stored.name, stored.id, "uint8", stored.row_bytes, stored.shape[0], (), ())


@dataclass(frozen=True)
class Listing:
    """A TableReader that knows the ids of each table's rows, and none of their values."""

    tables: Mapping[str, ListedTable]
    changes: Mapping[str, Bytes]
    sorted_keys: Callable[[str], Ids]  # Of a hash table under the keys layout.

    def id_chunks(self, table: Table) -> Iterator[Chunk]:
        """Each holds whole ranges."""
        listed, bits = self.tables[table.name], self.changes.get(table.name)
        count, step = table.rows, listed.step or 1
        if listed.index and listed.base and bits is not None:
            count = listed.base.shape[0] + listed.stored.own_rows
        keys = self.sorted_keys(table.name) if listed.stored.hashed else None
        span = step * max(1, min(_MOST_ROWS, _MOST_BYTES // table.row_bytes) // step)
        for start in range(0, count, span):
            places = np.arange(start, min(start + span, count), dtype=np.int64)
            if listed.used is not None:
                places = places[listed.used[places >> 3] >> (places & 7) & 1 == 1]
            yield blank_chunk(places if keys is None else keys[places], places, table.row_bytes)

    def chunks(self, table: Table) -> Iterator[Chunk]:
        raise GraphEditError(f"the values of table {table.name!r} are only in Redis and the export")

    def entries(self, entries: Entries) -> Iterator[EntryChunk]:
        raise GraphEditError("a vocabulary's keys are only in the export")


def blank_chunk(ids: Ids, places: Ids, width: int) -> Chunk:
    return Chunk(ids, places, np.broadcast_to(np.uint8(0), (len(ids), width)))


@dataclass(frozen=True)
class ListedRows(VersionRows):
    """With a `source`, that Redis stands in for the export, and what it gives is checked."""

    listing: Mapping[str, ListedTable] = field(default_factory=dict)
    source: Client | None = None

    @functools.cached_property
    def listed(self) -> list[ListedTable]:
        return list(self.listing.values())

    @functools.cached_property
    def stored(self) -> list[StoredTable]:
        return [table.stored for table in self.listed]

    def _parts(self, table: Table, own: bool) -> Iterator[tuple[Location, Chunk]]:
        placement = self.placements[table.name]
        if at := placement.own if own else placement.base:
            parts = (self.part(table, chunk, own) for chunk in self.reader.id_chunks(table))
            yield from ((at, part) for part in parts if len(part.ids))

    def _examine(
        self, client: Client, table: Table, at: Location, chunk: Chunk
    ) -> tuple[Held, Mask]:
        """What Redis holds, and which rows lie in a range that is all there but fails its sum."""
        listed, held = self.listing[table.name], self.layout.read(client, at, chunk)
        if listed.sums is None:
            return held, np.zeros(len(chunk.ids), bool)
        first = int(chunk.places[0]) // listed.step
        numbers = chunk.places // listed.step - first
        add_rows(
            sums := np.zeros(numbers[-1] + 1, np.uint64),
            listed.step,
            chunk._replace(rows=held.rows),
            first,
        )
        recorded = listed.sums[int(at is self.placements[table.name].base), first:][: len(sums)]
        fails = sums != recorded
        fails[numbers[held.lengths != table.row_bytes]] = False
        return held, fails[numbers]

    def _ranges(self, table: Table, chunk: Chunk, faulty: Mask) -> list[str]:
        listed = self.listing[table.name]
        numbers, word = (
            chunk.places // (listed.step or 1),
            "keys" if listed.stored.hashed else "rows",
        )
        ids = (chunk.ids[numbers == number] for number in np.unique(numbers[faulty])[:EXAMPLES])
        return [f"{word} {some[0]} to {some[-1]}" for some in ids]

    def check(
        self, client: Client, only: Mapping[str, Sequence[int]] | None = None
    ) -> list[TableCheck]:
        """A range that fails its checksum counts as one differing row: it has at least that."""
        results = [TableCheck(table.name, table.rows) for table in self.tables]
        with progress("checking", sum(table.rows for table in self.tables)) as advance:
            for table, result in zip(self.tables, results, strict=True):
                for at, chunk in (
                    part for own in (True, False) for part in self._parts(table, own)
                ):
                    held, fails = self._examine(client, table, at, chunk)
                    wrong, step = (
                        held.lengths != table.row_bytes,
                        self.listing[table.name].step or 1,
                    )
                    result.missing += (missing := int((held.lengths < 0).sum()))
                    result.differing += int(wrong.sum()) - missing
                    result.differing += len(np.unique(chunk.places[fails] // step))
                    result.examples += self.layout.describe(
                        at, chunk.take(np.flatnonzero(wrong)[:EXAMPLES])
                    )
                    result.ranges += self._ranges(table, chunk, wrong | fails)
                    del result.examples[EXAMPLES:], result.ranges[EXAMPLES:]
                    advance(len(chunk.ids))
        return results

    def _from_source(self, table: Table, at: Location, chunk: Chunk) -> Chunk:
        assert self.source
        held, fails = self._examine(self.source, table, at, chunk)
        if (faulty := fails | (held.lengths != table.row_bytes)).any():
            raise GraphEditError(
                f"in {self.source.name}, {self._ranges(table, chunk, faulty)[0]} of table "
                f"{table.name!r} are not all as they were converted, so they are not copied. Copy "
                "from another Redis, or upload from the export"
            )
        return chunk._replace(rows=held.rows)

    def chunks(self, table: Table) -> Iterator[Chunk]:
        """Only the version's own rows."""
        return (self._from_source(table, at, chunk) for at, chunk in self._parts(table, own=True))

    def base_repairs(self, client: Client) -> Iterator[Write]:
        """The source is read only where `client` fails the check."""
        assert self.source
        for table in self.tables:
            copied: set[int] = set()
            for at, chunk in self._parts(table, own=False):
                held, fails = self._examine(client, table, at, chunk)
                if not (fails.any() or (held.lengths != table.row_bytes).any()):
                    continue
                chunk = self._from_source(table, at, chunk)
                chunk = chunk.take(held.differs_from(chunk.rows))
                if self.layout.mends_single_rows:
                    yield from self.layout.writes(at, [chunk])
                    continue
                for number in sorted(blocks_of(at, chunk.places) - copied):
                    copied.add(number)
                    (block,) = self.source.get_rows(at.key_prefix, ids := np.array([number]))
                    yield Write(at.key_prefix, ids, np.frombuffer(block or b"", np.uint8)[None])

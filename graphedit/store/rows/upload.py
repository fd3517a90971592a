"""Brings a version's rows into Redis, and makes sure that they are there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from graphedit.core.errors import GraphEditError
from graphedit.core.progress import progress
from graphedit.core.tables import Chunk, Location, Table
from graphedit.store.redis.fence import Fence, Write
from graphedit.store.redis.memory import MemoryWatch, eviction_warning, key_bytes
from graphedit.store.rows.stored import VersionRows
from graphedit.store.rows.writer import CONNECTIONS, write_rows

_SAMPLE_ROWS, _SAMPLE_BYTES = 128, 1 << 15  # Read back from each table.


@dataclass(frozen=True)
class RowUpload:
    """One pass over the rows, under a claim that is already taken."""

    rows: VersionRows
    fence: Fence
    mb_per_second: float | None
    show_life: Callable[[], None]
    notify: Callable[[str], None]
    mends_base: bool  # It also restores the rows that a delta reads from its base.

    def run(self, fresh: bool, complete: bool) -> int:
        """Returns the number of keys written.

        `fresh`: no row can be there yet. Otherwise each is read first, and only faults are written,
        so a resumed run trusts nothing but what Redis holds now. `complete`: all were there once.
        """
        client, samples = self.fence.client, list[tuple[Location, Chunk]]()
        watch = self._watch_memory(fresh)

        def before_each(batch: list[Write]) -> None:
            self.show_life()
            sizes = (len(w.ids) * key_bytes(len(w.prefix) + 8, w.values.shape[1]) for w in batch)
            watch.allow(sum(sizes))

        def write(writes: Iterator[Write]) -> int:
            return write_rows(self.fence, writes, before_each, self.mb_per_second)

        total = sum(table.own_rows for table in self.rows.stored)
        with progress("checking" if complete else "uploading", total) as advance:
            written = write(self._own_writes(complete or not fresh, samples, advance))
        mended = write(self.rows.base_repairs(client)) if self.mends_base else 0
        if restored := mended + written * complete:
            self.notify(f"{restored:,} rows were missing or damaged in Redis, and are restored")
        self.fence.confirm()
        if client.servers.disturbed or watch.may_have_evicted():
            self.require_every_row()
        for at, chunk in samples:
            if (wrong := self.rows.differences(client, at, chunk)[1]).any():
                raise GraphEditError(
                    f"{client.name} does not give back what was written to "
                    f"{self.rows.layout.describe(at, chunk.take(wrong))[0]}. Check for other "
                    "writers, and any proxy"
                )
        return written + mended

    def _watch_memory(self, fresh: bool) -> MemoryWatch:
        client, rows = self.fence.client, self.rows
        watch = MemoryWatch(client, rows.keys.stem, CONNECTIONS)
        if warning := eviction_warning(client, watch.infos.values()):
            self.notify(warning)
        if watch.is_limited:
            own = np.array([table.own_rows for table in rows.stored])
            shares = (own if fresh else np.array(rows.count_absent(client))) / np.maximum(own, 1)
            watch.require_room(*map(int, shares @ rows.memory()))
        return watch

    def _own_writes(
        self,
        only_faults: bool,
        samples: list[tuple[Location, Chunk]],
        advance: Callable[[int], object],
    ) -> Iterator[Write]:
        rows = self.rows

        def sampled(table: Table, at: Location, count: int) -> Iterator[Chunk]:
            stride = -(-count // max(1, min(_SAMPLE_ROWS, _SAMPLE_BYTES // table.stored_bytes)))
            seen = 0
            for chunk in (rows.part(table, chunk) for chunk in rows.chunks(table)):
                if len(picked := np.arange(-seen % stride, len(chunk.ids), stride)):
                    samples.append((at, chunk.take(picked)))
                seen += len(chunk.ids)
                advance(len(chunk.ids))
                yield chunk

        for table, stored in zip(rows.tables, rows.stored, strict=True):
            if stored.own_rows:
                at = rows.placements[table.name].own
                writes = rows.layout.writes(at, sampled(table, at, stored.own_rows))
                yield from rows.faulty(self.fence.client, writes) if only_faults else writes

    def require_every_row(self) -> None:
        client = self.fence.client
        for table, lost in zip(self.rows.tables, self.rows.count_absent(client), strict=True):
            if lost:
                raise GraphEditError(
                    f"{client.name} has evicted or lost {lost:,} rows of table {table.name!r} "
                    "during the upload. Give it more memory, set maxmemory-policy to noeviction, "
                    "and run this again"
                )
        if self.mends_base and any(len(write.ids) for write in self.rows.base_repairs(client)):
            raise GraphEditError(
                f"{client.name} has evicted or lost rows of the base during the upload. Run this "
                "again"
            )

"""Brings one version's rows into Redis, and makes sure that they are there."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from graphedit.errors import GraphEditError
from graphedit.progress import progress
from graphedit.reports import TableCheck
from graphedit.store import delta, memory
from graphedit.store.claim import Claim
from graphedit.store.client import Client
from graphedit.store.fence import Write
from graphedit.store.formats import encode
from graphedit.store.keys import VersionKeys
from graphedit.store.manifest import PUBLISHED, UPLOADING, Manifest, StoredTable
from graphedit.store.replicas import await_replicas, count_replicas
from graphedit.store.writer import CONNECTIONS, write_rows
from graphedit.tables import Bytes, Chunk, Placement, Table, TableReader

_SAMPLE_ROWS, _SAMPLE_BYTES = 128, 1 << 15  # For each table.
_EXAMPLES = 5


def whole_placements(
    tables: Sequence[Table], keys: VersionKeys, digest: str
) -> dict[str, Placement]:
    return {table.name: Placement(keys.location(table.id, digest)) for table in tables}


@dataclass
class Upload:
    client: Client
    keys: VersionKeys
    digest: str
    tables: Sequence[Table]
    reader: TableReader
    notify: Callable[[str], None]
    base: Manifest | None = None
    mb_per_second: float | None = None
    replica_wait_s: float = 0
    created: float = field(default_factory=time.time)
    placements: dict[str, Placement] = field(init=False)
    claim: Claim = field(init=False)

    def __post_init__(self) -> None:
        self.placements = whole_placements(self.tables, self.keys, self.digest)
        manifest = Manifest(
            self.keys.version,
            self.keys.key_prefix,
            self.digest,
            self._stored(),
            secrets.token_hex(8),
            base_version=self.base.version if self.base else None,
            base_digest=self.base.digest if self.base else None,
            created=self.created,
        )
        self.claim = Claim(self.client, manifest)

    def run(self, compare_with_base: bool = True) -> int:
        """Claims the version and leaves it servable. Returns the number of rows written.

        Without `compare_with_base`, the rows that `use_changes` left in the base are restored too.
        """
        self._read_through()
        self.claim.take(self._find_foreign_row, lambda: not any(t.differing for t in self.check()))
        if self.base:
            # A drop marks the base and then looks for deltas, so one of the two sees the other.
            delta.require_base(self.client, self.base.keys, self.base.digest)
        if self.base and compare_with_base:
            self._find_changes(self.base)
        watch = memory.MemoryWatch(self.client, self.keys.stem, CONNECTIONS)
        if warning := memory.eviction_warning(self.client, watch.infos.values()):
            self.notify(warning)
        if watch.is_limited:
            absent = [
                self.own_rows(t) if self.claim.is_ours else self._absent(t) for t in self.tables
            ]
            watch.require_room(sum(absent), self._memory_for(absent))
        replicas = count_replicas(self.client) if self.replica_wait_s else None

        def before_each(batch: list[Write]) -> None:
            self.claim.show_life()
            watch.allow(
                sum(
                    len(w.ids) * memory.key_bytes(len(w.prefix) + 8, w.values.shape[1])
                    for w in batch
                )
            )

        def write(writes: Iterator[Write]) -> int:
            return write_rows(self.claim.fence(), writes, before_each, self.mb_per_second)

        state = self.claim.manifest.state
        complete = state != UPLOADING
        samples: list[tuple[Table, Chunk]] = []
        with progress(
            "checking" if complete else "uploading", sum(map(self.own_rows, self.tables))
        ) as advance:
            written = write(self._batches(complete, samples, advance))
        restored = written if complete else 0
        if not compare_with_base:
            in_base = write(self._base_repairs())
            written, restored = written + in_base, restored + in_base
        if restored:
            self.notify(f"{restored:,} rows were missing or damaged in Redis, and are restored")
        self.claim.confirm()
        if self.client.servers.disturbed or watch.may_have_evicted():
            self._require_every_row()
        self._require_samples(samples)
        self.claim.mark_uploaded(self._stored(), self.needs_base)
        if self.replica_wait_s and (written or state != PUBLISHED):
            self.client.servers.disturbed = False
            scratch = f"{self.keys.stem}:wait:"
            await_replicas(self.client, scratch, replicas, self.replica_wait_s, self.notify)
            if self.client.servers.disturbed:  # The wait may have ended on a new primary.
                self._require_every_row()
        return written

    @property
    def needs_base(self) -> bool:
        return any(placement.base for placement in self.placements.values())

    def own_rows(self, table: Table) -> int:
        changed = self.placements[table.name].changed
        return (
            table.rows
            if changed is None
            else int.from_bytes(changed.tobytes(), "little").bit_count()
        )

    def expected_memory(self) -> int:
        return self._memory_for(list(map(self.own_rows, self.tables)))

    def _memory_for(self, counts: Sequence[int]) -> int:
        pairs = zip(self.tables, counts, strict=True)
        return sum(memory.expected_bytes(t, self.keys) * count // t.rows for t, count in pairs)

    def use_changes(self, changes: Mapping[str, Bytes]) -> None:
        """Takes a delta's changed rows from a converted model instead of comparing."""
        if not self.base:
            return
        for name, stored in delta.counterparts(self.tables, self.base).items():
            if name in changes:
                base = self.base.keys.location(stored.id, self.base.digest)
                self.placements[name] = Placement(self.placements[name].own, base, changes[name])

    def check(self, only: Mapping[str, Sequence[int]] | None = None) -> list[TableCheck]:
        """Reads every row, or `only` these of each table, from where the op would."""
        results = []
        with progress("checking", sum(table.rows for table in self.tables)) as advance:
            for table in self.tables:
                result, base = TableCheck(table.name, table.rows), self.placements[table.name].base
                for chunk in self._chunks(table):
                    advance(len(chunk.ids))
                    if only is not None:
                        chunk = chunk.take(np.isin(chunk.ids, only.get(table.name, [])))
                    own = self._is_own(table, chunk)
                    parts = [
                        (self._prefix(table), own),
                        *([(base.key_prefix, ~own)] if base else []),
                    ]
                    for prefix, which in parts:
                        missing, wrong = delta.differences(
                            self.client, prefix, part := chunk.take(which)
                        )
                        result.missing += int(missing.sum())
                        result.differing += int((wrong & ~missing).sum())
                        wanted = _EXAMPLES - len(result.examples)
                        result.examples += [f"{prefix}{row}" for row in part.ids[wrong][:wanted]]
                results.append(result)
        return results

    def _stored(self) -> list[StoredTable]:
        return [StoredTable.of(table, self.own_rows(table)) for table in self.tables]

    def _prefix(self, table: Table) -> str:
        return self.keys.row_prefix(table.id)

    def _chunks(self, table: Table) -> Iterator[Chunk]:
        return (encode(table, chunk) for chunk in self.reader.chunks(table) if len(chunk.ids))

    def _is_own(self, table: Table, chunk: Chunk) -> NDArray[np.bool_]:
        changed = self.placements[table.name].changed
        return (
            np.ones(len(chunk.ids), bool)
            if changed is None
            else delta.is_set(changed, chunk.places)
        )

    def _own(self, table: Table, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        if self.placements[table.name].changed is None:
            return chunks
        return (chunk.take(self._is_own(table, chunk)) for chunk in chunks)

    def _read_through(self) -> None:
        """A checksum fails only at a tensor's end: too late, if it overwrote good rows."""
        for table in self.tables:
            for _ in self.reader.chunks(table):
                pass

    def _find_foreign_row(self) -> str | None:
        """Scans Redis or asks for each of our keys, whichever is less work."""
        sizes = self.client.ask_primaries("DBSIZE")
        if sizes and sum(sizes.values()) < sum(table.rows for table in self.tables):
            with contextlib.suppress(GraphEditError):  # SCAN may be blocked.
                found = (key for keys in self.client.scan(self.keys.row_pattern()) for key in keys)
                return next((key.decode() for key in found if self.keys.parse_row(key)), None)
        for table in self.tables:
            for chunk in self.reader.id_chunks(table):
                if self.client.count_rows(self._prefix(table), chunk.ids):
                    return f"{self._prefix(table)}*"
        return None

    def _find_changes(self, base: Manifest) -> None:
        changes, counterparts = {}, delta.counterparts(self.tables, base)
        with progress(
            f"comparing with {base.version}", sum(table.rows for table in self.tables)
        ) as advance:
            for table in self.tables:
                if not (stored := counterparts.get(table.name)):
                    why = "is new, or has another width or format than"
                else:
                    prefix = base.keys.row_prefix(stored.id)
                    bits = delta.changed_rows(
                        self.client, table, self._chunks(table), stored, prefix, advance
                    )
                    if bits is not None:
                        changes[table.name] = bits
                        continue
                    why = "has mostly changed from what it was"
                self.notify(
                    f"table {table.name!r} {why} in version {base.version}, so it is uploaded whole"
                )
        self.use_changes(changes)

    def _batches(
        self,
        only_repair: bool,
        samples: list[tuple[Table, Chunk]],
        advance: Callable[[int], object],
    ) -> Iterator[Write]:
        for table in self.tables:
            wanted = max(1, min(_SAMPLE_ROWS, _SAMPLE_BYTES // table.stored_bytes))
            stride, seen = -(-self.own_rows(table) // wanted), 0
            for chunk in self._own(table, self._chunks(table)) if stride else ():
                sampled = np.arange(-seen % stride, len(chunk.ids), stride)
                if len(sampled):
                    samples.append((table, chunk.take(sampled)))
                seen += len(chunk.ids)
                advance(len(chunk.ids))
                if only_repair:
                    chunk = chunk.take(
                        delta.differences(self.client, self._prefix(table), chunk)[1]
                    )
                yield Write(self._prefix(table), chunk.ids, chunk.rows)

    def _base_repairs(self) -> Iterator[Write]:
        """An unchanged row has the same bytes in this original as in the base's."""
        for table in self.tables:
            if not (base := self.placements[table.name].base):
                continue
            for chunk in self._chunks(table):
                shared = chunk.take(~self._is_own(table, chunk))
                wrong = delta.differences(self.client, base.key_prefix, shared)[1]
                yield Write(base.key_prefix, shared.ids[wrong], shared.rows[wrong])

    def _require_samples(self, samples: list[tuple[Table, Chunk]]) -> None:
        for table, chunk in samples:
            if (wrong := delta.differences(self.client, self._prefix(table), chunk)[1]).any():
                raise GraphEditError(
                    f"{self.client.name} does not give back what was written to "
                    f"{self._prefix(table)}{chunk.ids[wrong][0]}. Check for other writers, and any "
                    "proxy"
                )

    def _absent(self, table: Table) -> int:
        chunks = self._own(table, self.reader.id_chunks(table))
        found = sum(self.client.count_rows(self._prefix(table), chunk.ids) for chunk in chunks)
        return self.own_rows(table) - found

    def _require_every_row(self) -> None:
        for table in self.tables:
            if lost := self._absent(table):
                raise GraphEditError(
                    f"{self.client.name} has evicted or lost {lost:,} rows of table {table.name!r} "
                    "during the upload. Give it more memory, set maxmemory-policy to noeviction, "
                    "and run this again"
                )

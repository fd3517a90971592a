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
from graphedit.store.formats import encode
from graphedit.store.keys import VersionKeys
from graphedit.store.manifest import UPLOADING, Manifest, StoredTable
from graphedit.store.writer import write_rows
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
        self.claim.take(self._find_foreign_row, lambda: not any(t.differing for t in self.check()))
        if self.base:
            # A drop marks the base and then looks for deltas, so one of the two sees the other.
            delta.require_base(self.client, self.base.keys, self.base.digest)
        if not self.claim.is_ours or (self.base and not compare_with_base):
            self._read_through()
        if self.base and compare_with_base:
            self._find_changes(self.base)
        infos = memory.server_info(self.client)
        if warning := memory.eviction_warning(self.client, infos):
            self.notify(warning)
        if self.claim.is_ours:
            memory.require_room(self.client, infos, self.expected_memory())

        complete = self.claim.manifest.state != UPLOADING
        samples: list[tuple[Table, Chunk]] = []
        with progress(
            "checking" if complete else "uploading", sum(map(self.own_rows, self.tables))
        ) as advance:
            batches = self._batches(complete, samples, advance)
            written = write_rows(self.client, batches, self.claim.confirm, self.mb_per_second)
        restored = written if complete else 0
        if not compare_with_base:
            in_base = write_rows(
                self.client, self._base_repairs(), self.claim.confirm, self.mb_per_second
            )
            written, restored = written + in_base, restored + in_base
        if restored:
            self.notify(f"{restored:,} rows were missing or damaged in Redis, and are restored")
        evicted = memory.evictions(infos)
        if (
            self.client.servers.disturbed
            or evicted is None
            or evicted != memory.evictions(memory.server_info(self.client))
        ):
            self._require_every_row()
        self._require_samples(samples)
        self.claim.mark_uploaded(self._stored(), self.needs_base)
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
        return sum(
            memory.expected_bytes(t, self.keys) * self.own_rows(t) // t.rows for t in self.tables
        )

    def use_changes(self, changes: Mapping[str, Bytes]) -> None:
        """Takes a delta's changed rows from a converted model instead of comparing."""
        for table in self.tables:
            if (
                self.base
                and table.name in changes
                and (stored := delta.counterpart(table, self.base))
            ):
                base = self.base.keys.location(stored.id, self.base.digest)
                self.placements[table.name] = Placement(
                    self.placements[table.name].own, base, changes[table.name]
                )

    def check(self) -> list[TableCheck]:
        """Reads every row from where the op would, and writes nothing."""
        results = []
        with progress("checking", sum(table.rows for table in self.tables)) as advance:
            for table in self.tables:
                result, base = TableCheck(table.name, table.rows), self.placements[table.name].base
                for chunk in self._chunks(table):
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
                    advance(len(chunk.ids))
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
        if sizes and sum(sizes) < sum(table.rows for table in self.tables):
            with contextlib.suppress(GraphEditError):  # SCAN may be blocked.
                found = (key for keys in self.client.scan(self.keys.row_pattern()) for key in keys)
                return next((key.decode() for key in found if self.keys.parse_row(key)), None)
        for table in self.tables:
            for chunk in self.reader.id_chunks(table):
                if self.client.count_rows(self._prefix(table), chunk.ids):
                    return f"{self._prefix(table)}*"
        return None

    def _find_changes(self, base: Manifest) -> None:
        changes = {}
        with progress(
            f"comparing with {base.version}", sum(table.rows for table in self.tables)
        ) as advance:
            for table in self.tables:
                if not (stored := delta.counterpart(table, base)):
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
    ) -> Iterator[tuple[str, Chunk]]:
        for table in self.tables:
            wanted = max(1, min(_SAMPLE_ROWS, _SAMPLE_BYTES // table.stored_bytes))
            stride, seen = -(-self.own_rows(table) // wanted), 0
            for chunk in self._own(table, self._chunks(table)) if stride else ():
                sampled = np.arange(-seen % stride, len(chunk.ids), stride)
                if len(sampled):
                    samples.append((table, chunk.take(sampled)))
                seen += len(chunk.ids)
                if only_repair:
                    yield (
                        self._prefix(table),
                        chunk.take(delta.differences(self.client, self._prefix(table), chunk)[1]),
                    )
                else:
                    yield self._prefix(table), chunk
                advance(len(chunk.ids))

    def _base_repairs(self) -> Iterator[tuple[str, Chunk]]:
        """An unchanged row has the same bytes in this original as in the base's."""
        for table in self.tables:
            if not (base := self.placements[table.name].base):
                continue
            for chunk in self._chunks(table):
                shared = chunk.take(~self._is_own(table, chunk))
                wrong = delta.differences(self.client, base.key_prefix, shared)[1]
                yield base.key_prefix, shared.take(wrong)

    def _require_samples(self, samples: list[tuple[Table, Chunk]]) -> None:
        for table, chunk in samples:
            if (wrong := delta.differences(self.client, self._prefix(table), chunk)[1]).any():
                raise GraphEditError(
                    f"{self.client.name} does not give back what was written to "
                    f"{self._prefix(table)}{chunk.ids[wrong][0]}. Check for other writers, and any "
                    "proxy"
                )

    def _require_every_row(self) -> None:
        for table in self.tables:
            chunks = self._own(table, self.reader.id_chunks(table))
            found = sum(self.client.count_rows(self._prefix(table), chunk.ids) for chunk in chunks)
            if lost := self.own_rows(table) - found:
                raise GraphEditError(
                    f"{self.client.name} has evicted or lost {lost:,} rows of table {table.name!r} "
                    "during the upload. Give it more memory, set maxmemory-policy to noeviction, "
                    "and run this again"
                )

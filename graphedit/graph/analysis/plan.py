"""Decides which tables move. The plan is what `inspect` prints and `rewrite` carries out."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import tensorflow as tf

from graphedit.core.entries import EntryReader, UnusableEntriesError
from graphedit.core.errors import GraphEditError
from graphedit.core.formats import RAW
from graphedit.core.options import KEYS, PACKED, ModelOptions
from graphedit.core.tables import CheckpointIndex, Extent, Part, Shape, Table, TensorInfo
from graphedit.core.text import listed
from graphedit.graph.analysis.candidates import Candidate, find_candidates
from graphedit.graph.analysis.leftovers import leftover_keys, leftover_sources
from graphedit.graph.analysis.naming import source_names
from graphedit.graph.analysis.origins import Origins
from graphedit.graph.analysis.selection import select
from graphedit.graph.analysis.trace import Trace, constant_checksum
from graphedit.graph.analysis.vocabularies import Survey, bucket_table, survey_sources
from graphedit.graph.ir import signatures
from graphedit.graph.ir.flow import Frame, Kind, Restored, Source
from graphedit.graph.patterns.partition import Group, Site


@dataclass
class Plan:
    """What moves, where it is looked up, and what else leaves with it."""

    trace: Trace
    candidates: list[Candidate]  # Tables.
    vocabularies: list[Candidate]
    moved: dict[Group, Table]
    sites: dict[Frame, list[Site]]
    emptied: dict[Source, Table | None]  # Moved sources, and (with None) their slots and copies.
    unused_keys: set[str]
    layout: str
    surveys: dict[Source, Survey]
    origins: Origins

    @property
    def embeddings(self) -> list[Table]:
        return [table for table in self.moved.values() if not table.hashing]

    @property
    def tables(self) -> list[Table]:
        """All that goes to Redis, by id: tables, vocabularies, and hash tables' indexes."""
        return [*self.moved.values(), *(t.index for t in self.moved.values() if t.index)]

    def owners(self) -> set[int]:
        """The objects through which the saved one reaches what has moved."""
        objects = self.trace.model.meta.object_graph_def.nodes
        found = {
            number for number, source in self.trace.objects.items() if self.emptied.get(source)
        }
        parents = defaultdict(list)
        for number, saved in enumerate(objects):
            for child in saved.children:
                parents[child.node_id].append(number)
        for number in (queue := list(found)):
            queue += (new := set(parents[number]) - found)
            found |= new
        return found

    def unlisted(self, least_bytes: int) -> list[Source]:
        """Large weights that stay and are neither tables nor vocabularies."""
        listed = {s for c in (*self.candidates, *self.vocabularies) for s in c.group.sources}
        others = (
            s for s in self.trace.sources.values() if s not in listed and s not in self.emptied
        )
        return [s for s in others if s.shape and math.prod(s.shape) * s.dtype.size >= least_bytes]

    def digest(self, base_digest: str = "") -> str:
        """Stands for the rows. Stored models carry it, so what goes into it must never change."""
        described = [
            [t.name, t.id, t.dtype, t.rows, t.row_shape, t.partition, t.stored_format, t.markers]
            + [[part.extent, part.checksum] for part in (*t.parts, t.hash_keys) if part]
            for t in self.tables
        ]
        whole = [base_digest, described, *[self.layout] * (self.layout != KEYS)]
        return hashlib.sha256(json.dumps(whole).encode()).hexdigest()[:32]


def make_plan(
    trace: Trace, checkpoint: CheckpointIndex | None, read: EntryReader, options: ModelOptions
) -> Plan:
    """Without a checkpoint, shapes come from the graph, and the tables cannot be uploaded."""
    if not signatures.served_names(trace.model.meta):
        raise GraphEditError(
            "the model has no signature and no function to call, so nothing says how its tables "
            "are used. Export it with a signature"
        )
    tensors, store_as = checkpoint.tensors if checkpoint else {}, options.store_as
    _require_servable(trace)
    if checkpoint:
        _read_shapes(trace, checkpoint)
    names = source_names(trace)
    surveys, unreadable = survey_sources(trace, origins := Origins(trace), read)
    candidates, sites = find_candidates(
        trace, names, packed := options.layout == PACKED, unreadable
    )
    _keep_inconsistent(trace, candidates, tensors)
    for c in (c for c in candidates if not c.reason):
        uses = (use for source in c.group.sources for use in source.uses)
        c.has_fixed_ids = all(origins.is_fixed(u) for u in uses if u.gathers and u.serving)
    select(candidates, options)
    buckets = _fill_buckets(candidates, surveys, read) if packed else {}

    moving, moved = [candidate for candidate in candidates if not candidate.reason], {}
    index_ids = itertools.count(len(moving))
    for number, c in enumerate(moving):
        if c.is_vocabulary:
            moved[c.group] = dataclasses.replace(buckets[c], id=number)
        else:
            index = dataclasses.replace(buckets[c], id=next(index_ids)) if c in buckets else None
            moved[c.group] = _table(c, number, tensors, store_as, index)
    emptied: dict[Source, Table | None] = {s: t for g, t in moved.items() for s in g.sources}
    unused_keys = leftover_keys(trace, emptied, tensors)
    emptied.update(dict.fromkeys(leftover_sources(trace, emptied, names, tensors)))
    tables, vocabularies = ([c for c in candidates if c.is_vocabulary == v] for v in (False, True))
    return Plan(
        trace,
        tables,
        vocabularies,
        moved,
        sites,
        emptied,
        unused_keys,
        options.layout,
        surveys,
        origins,
    )


def _fill_buckets(
    candidates: list[Candidate], surveys: Mapping[Source, Survey], read: EntryReader
) -> dict[Candidate, Table]:
    """For each vocabulary and hash table that is to move. One that cannot gets its reason."""
    found = {}
    for c in candidates:
        if not c.reason and (survey := surveys.get(source := c.group.sources[0])):
            name = c.name if c.is_vocabulary else f"{c.name} (index)"
            try:
                found[c] = table = bucket_table(name, survey.entries, read)
            except UnusableEntriesError as problem:
                c.reason = str(problem)
                continue
            assert table.hashing
            source.shape = (table.hashing.entries, *c.shape[1:])
    return found


def _require_servable(trace: Trace) -> None:
    unset = [
        source.name
        for source in trace.sources.values()
        if source.kind == "variable"
        and not any(use.kind is Kind.ASSIGN and (use.serving or use.saving) for use in source.uses)
        and any(use.serving and use.kind is not Kind.HARMLESS for use in source.uses)
    ]
    if unset:
        raise GraphEditError(
            "the model could not be served in the first place: its signatures read variables that "
            f"loading never sets ({listed(unset, 3)}). Export it again: for Keras 3, with "
            "model.export() instead of tf.saved_model.save"
        )


def _extent(restored: Restored, shape: Shape) -> Extent:
    """A slice spec reads "1003 8 0,251:-": the whole shape, then start and length on each axis."""
    ranges = restored.spec.split()[-1].split(":") if restored.spec else ["-"] * len(shape)
    pairs = ((0, size) if r == "-" else r.split(",") for r, size in zip(ranges, shape, strict=True))
    return tuple((int(start), int(length)) for start, length in pairs)


def _read_shapes(trace: Trace, checkpoint: CheckpointIndex) -> None:
    for source in trace.sources.values():
        if source.kind == "constant":
            continue
        if not source.restored:
            source.shape = None
            continue
        info = checkpoint.tensors.get(source.restored.key)
        if info is None or info.dtype != source.dtype.name:
            raise GraphEditError(
                f"the checkpoint has no {source.dtype.name} tensor {source.restored.key!r}, which "
                "the graph restores. The two are from different exports: export the model again"
            )
        source.shape = tuple(length for _, length in _extent(source.restored, info.shape))


def _keep_inconsistent(
    trace: Trace, candidates: list[Candidate], tensors: Mapping[str, TensorInfo]
) -> None:
    reasons: dict[Source, str] = {}
    readers = Counter(source.restored for source in trace.sources.values())
    for source in trace.sources.values():
        if source.restored and readers[source.restored] > 1:
            reasons[source] = "another variable is restored from the same checkpoint entry"
    for number, source in trace.objects.items():
        key = trace.object_keys.get(number)
        if key and source.restored and tensors.get(key) != tensors.get(source.restored.key):
            reasons[source] = f"tf.saved_model.load would read other values for it, from {key!r}"
    for candidate in candidates:
        found = (reasons[source] for source in candidate.group.sources if source in reasons)
        candidate.reason = candidate.reason or next(found, "")


def _part(restored: Restored | None, shape: Shape, tensors: Mapping[str, TensorInfo]) -> Part:
    if not restored or restored.key not in tensors:
        return Part(tuple((0, size) for size in shape))
    info = tensors[restored.key]
    return Part(_extent(restored, info.shape), restored.key, " ".join(map(str, info.checksums)))


def _table(
    candidate: Candidate,
    number: int,
    tensors: Mapping[str, TensorInfo],
    store_as: str | None,
    index: Table | None,
) -> Table:
    parts = []
    for source in candidate.group.sources:
        part = _part(source.restored, source.shape or (), tensors)
        if source.kind == "constant":
            read = functools.partial(tf.make_ndarray, source.node.attr("value").tensor)
            part = Part(part.extent, checksum=constant_checksum(source.node), constant=read)
        elif index:  # The keys also say which of a dense hash table's rows are entries.
            keys = _part(source.restored_keys, (), tensors)
            part = dataclasses.replace(part, checksum=f"{part.checksum} {keys.checksum}")
        parts.append(part)
    first, (rows, *row_shape) = candidate.group.sources[0], candidate.shape
    table = Table(
        name=candidate.name,
        id=number,
        dtype=candidate.dtype.name,
        item_size=candidate.dtype.size,
        rows=rows,
        row_shape=tuple(row_shape),
        parts=tuple(parts),
        partition=candidate.group.partition,
        index=index,
    )
    if first.kind == "hash" and not index:
        nodes = (first.body.nodes[ref.node] for ref in first.node.inputs)
        markers = tuple(tf.make_ndarray(node.attr("value").tensor).item() for node in nodes)
        keys = _part(first.restored_keys, (), tensors)
        table = dataclasses.replace(table, hash_keys=keys, markers=markers)
    smaller = dataclasses.replace(table, stored_format=store_as or RAW)
    return smaller if table.dtype == "float32" and smaller.stored_bytes < table.row_bytes else table

"""Recognises tf.nn.embedding_lookup_sparse around a draft lookup."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from graphedit.graph.index import Node, Ref
from graphedit.graph.kv_node import Lookup
from graphedit.graph.match import SELECT, Match, require
from graphedit.graph.op_defs import LOOKUP_OP
from graphedit.graph.replace import type_attr
from graphedit.graph.uses import SEGMENT_OPS

DIVISIONS = ("RealDiv", "DivNoNan")
POOLED_ROOTS = (*SEGMENT_OPS, "SegmentSum", *DIVISIONS)


class Pooled(NamedTuple):
    """A lookup and its inputs: the ids, then the extras."""

    lookup: Lookup
    inputs: tuple[Ref, ...]


def match_pooled(match: Match, result: Ref) -> Pooled:
    node = match.node(result, *POOLED_ROOTS, LOOKUP_OP)
    if node.op == LOOKUP_OP:  # The segment op read the table itself.
        require(node.lookup and "segments" in node.lookup.options)
        return Pooled(node.lookup, node.inputs)
    if node.op in SEGMENT_OPS:
        (rows, positions, segments), weights = node.inputs, []
        options = [SEGMENT_OPS[node.op]]
        segments_dtype = type_attr(node, "Tsegmentids")
    else:
        total = node if node.op == "SegmentSum" else match.node(node.inputs[0], "SegmentSum")
        products, segments = total.inputs
        gathered, column = match.inputs(products, "Mul")
        rows, positions = gather_inputs(match, gathered)
        weights = [_column_of(match, column)]
        options = ["weighted", *_weighted_combiner(match, node, column, segments)]
        segments_dtype = type_attr(total, "Tindices")

    max_norm = None
    if match.op_of(rows) == "RealDiv":
        rows, max_norm = _clipped(match, rows)
        options.append("clip")
    draft = match.node(rows, LOOKUP_OP)
    require(draft.lookup and draft.lookup.poolable and not draft.lookup.options)
    unique = match.node(draft.inputs[0], "Unique")
    require(match.node(positions, "Unique", output=1) is unique)
    lookup = dataclasses.replace(
        draft.lookup,
        options=("segments", *options),
        extra_dtypes=(segments_dtype, *[tf.float32] * len(weights)),
        pooled_rank=1,
        max_norm=max_norm or 0.0,
    )
    return Pooled(lookup, (unique.inputs[0], segments, *weights))


def gather_inputs(match: Match, ref: Ref) -> tuple[Ref, Ref]:
    gather = match.node(ref, "GatherV2", "Gather")
    require(not gather.attr("batch_dims").i)
    if gather.op == "GatherV2":
        match.equals(gather.inputs[2], 0)
    return gather.inputs[0], gather.inputs[1]


def ones_like(match: Match, ref: Ref) -> Ref:
    """The tensor whose shape `ref`, which is all ones, has."""
    if match.op_of(ref) == "OnesLike":
        return match.inputs(ref, "OnesLike")[0]
    return match.inputs(match.with_constants(ref, "Fill", 1), "Shape")[0]


def _column_of(match: Match, column: Ref) -> Ref:
    weights, shape = match.inputs(column, "Reshape")
    if (fixed := match.constants.value(shape)) is not None:
        require(fixed.shape == (2,) and fixed[1] == 1)
        return weights
    count, ones = match.concat(shape)
    if match.constants.value(count) is None:
        match.shape_of(count, weights)
    match.equals(ones, [1])
    return weights


def _weighted_combiner(match: Match, node: Node, column: Ref, segments: Ref) -> list[str]:
    if node.op == "SegmentSum":
        return ["sum"]
    divisor, combiner = node.inputs[1], "mean"
    if match.op_of(divisor) == "Sqrt":
        divisor, combiner = match.inputs(divisor, "Sqrt")[0], "sqrtn"
    summed, same_segments = match.inputs(divisor, "SegmentSum")
    match.same(segments, same_segments)
    match.same(column, summed if combiner == "mean" else match.with_constants(summed, "Pow", 2))
    return [combiner, "divide_no_nan"] if node.op == "DivNoNan" else [combiner]


def _clipped(match: Match, ref: Ref) -> tuple[Ref, float]:
    """tf.clip_by_norm: rows * max_norm / max(norm, max_norm), with a guard for a norm of 0."""
    scaled, divisor = match.inputs(ref, "RealDiv")
    rows, limit = match.inputs(scaled, "Mul")
    max_norm = match.scalar(limit)
    require(np.isfinite(max_norm) and max_norm > 0)
    positive, root, squares = match.inputs(
        match.with_constants(divisor, "Maximum", max_norm), *SELECT
    )
    match.same(squares, match.with_constants(positive, "Greater", 0))
    same_positive, same_squares, ones = match.inputs(match.inputs(root, "Sqrt")[0], *SELECT)
    match.same(positive, same_positive)
    match.same(squares, same_squares, ones_like(match, ones))
    total = match.node(squares, "Sum")
    require(total.attr("keep_dims").b)
    match.equals(total.inputs[1], [1])
    match.same(rows, *match.inputs(total.inputs[0], "Mul"))
    return rows, float(max_norm)

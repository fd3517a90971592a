"""Recognises tf.nn.safe_embedding_lookup_sparse, which feature columns use, from its last node."""

import dataclasses

import tensorflow as tf

from graphedit.graph.ir.index import Node, Ref
from graphedit.graph.patterns.match import SELECT, Folded, Match, Pattern, require
from graphedit.graph.patterns.pooled import gather_inputs, match_pooled, ones_like

_FILL = "SparseFillEmptyRows"


def match_safe(match: Match) -> Folded:
    result, output_shape = match.root.inputs
    leading, trailing = match.concat(output_shape)
    match.shape_of(match.with_constants(trailing, "Slice", [1], [-1]), result)
    whole_shape, begin, count = match.inputs(leading, "Slice")
    match.equals(begin, [0])
    require(
        match.value(count).shape == (1,) and (rank := int(match.value(count)[0])) > 0,
        "the rank is unknown",
    )
    dense_shape = match.inputs(whole_shape, "Cast")[0]

    is_empty = None
    if match.op_of(result) in SELECT:
        result, is_empty = _zeroed(match, result)
    lookup, (filled_ids, segments, *filled_weights) = match_pooled(match, result)
    fill = match.node(filled_ids, _FILL, output=1)
    require(
        match.node(_first_column(match, segments), _FILL) is fill, "the segments are of other ids"
    )
    options = ["safe", *lookup.options[1:]]
    if is_empty:
        require(match.node(is_empty, _FILL, output=2) is fill, "other rows are zeroed")
        options.append("zero_empty")

    reshape, ids, masks = _pruned(match, fill)
    weights = []
    if filled_weights:
        weights_fill = match.node(filled_weights[0], _FILL, output=1)
        match.equals(weights_fill.inputs[3], 1)
        same_reshape, all_weights, same_masks = _pruned(match, weights_fill)
        require(same_reshape is reshape and same_masks == masks, "the weights are pruned otherwise")
        weights = [all_weights]
    _valid_ids(match, masks[0], ids, weights)
    if len(masks) > 1:
        require(len(masks) == 2 and weights, "ids are pruned too often")
        remaining, mask = _retained(match, match.with_constants(masks[1], "Greater", 0))
        match.same(remaining, weights[0])
        require(mask == masks[0], "weights are pruned twice")
        options.append("positive_weights")

    _flattened(match, reshape, dense_shape, rank)
    lookup = dataclasses.replace(
        lookup,
        options=tuple(options),
        extra_dtypes=(tf.int64, tf.int64, *[tf.float32] * len(weights)),
        pooled_rank=rank,
        default_id=int(match.scalar(fill.inputs[3])),
    )
    return Folded(lookup, (ids, *reshape.inputs[:2], *weights))


def _zeroed(match: Match, ref: Ref) -> tuple[Ref, Ref]:
    """where(tile(is_empty), 0, result)"""
    condition, zeros, result = match.inputs(ref, *SELECT)
    match.same(result, match.inputs(zeros, "ZerosLike")[0])
    column, multiples = match.inputs(condition, "Tile")
    counts = match.inputs(multiples, "Pack")
    require(len(counts) == 2, "the mask is tiled otherwise")
    match.equals(counts[0], 1)
    _require_masks(match.node(counts[1], "StridedSlice"), shrink_axis_mask=1)
    match.shape_of(match.with_constants(counts[1], "StridedSlice", [1], [2], [1]), result)
    return result, match.with_constants(column, "Reshape", [-1, 1])


def _first_column(match: Match, ref: Ref) -> Ref:
    if match.op_of(ref) == "Cast":
        ref = match.inputs(ref, "Cast")[0]
    _require_masks(match.node(ref, "StridedSlice"), begin_mask=1, end_mask=1, shrink_axis_mask=2)
    return match.with_constants(ref, "StridedSlice", [0, 0], [0, 1], [1, 1])


def _require_masks(node: Node, **masks: int) -> None:
    for kind in ("begin", "end", "ellipsis", "new_axis", "shrink_axis"):
        require(node.attr(f"{kind}_mask").i == masks.get(f"{kind}_mask", 0), "it slices otherwise")


def _retained(match: Match, ref: Ref) -> tuple[Ref, Ref]:
    """One half of tf.sparse.retain: what it is given, and the mask."""
    before, positions = gather_inputs(match, ref)
    mask = match.inputs(match.with_constants(positions, "Reshape", [-1]), "Where")[0]
    return before, match.resolve(mask)


def _pruned(match: Match, fill: Node) -> tuple[Node, Ref, list[Ref]]:
    """Gives the SparseReshape, the values before pruning, and the masks in order."""
    indices, values, shape, _ = fill.inputs
    masks: list[Ref] = []
    while match.op_of(indices) != "SparseReshape":
        indices, mask = _retained(match, indices)
        values, same_mask = _retained(match, values)
        require(mask == same_mask, "two masks prune the ids")
        masks.insert(0, mask)
    reshape = match.node(indices, "SparseReshape")
    require(
        masks and match.node(shape, "SparseReshape", output=1) is reshape, "the ids are not pruned"
    )
    return reshape, match.resolve(values), masks


def _valid_ids(match: Match, mask: Ref, ids: Ref, weights: list[Ref]) -> None:
    if weights and match.op_of(mask) == "LogicalAnd":
        mask, everything = match.inputs(mask, "LogicalAnd")
        if (fixed := match.constants.value(everything)) is None:
            match.same(weights[0], ones_like(match, everything))
        else:
            require(fixed.all(), "a mask prunes valid ids")
    match.same(ids, match.with_constants(mask, "GreaterEqual", 0))


def _flattened(match: Match, reshape: Node, dense_shape: Ref, rank: int) -> None:
    """The ids are reshaped to [prod(shape[:rank]), shape[rank]]."""
    sizes = match.inputs(reshape.inputs[2], "Pack")
    require(len(sizes) == 2, "the ids are no matrix")
    leading = match.with_constants(
        match.with_constants(sizes[0], "Prod", [0]), "Slice", [0], [rank]
    )
    whole, last = gather_inputs(match, sizes[1])
    match.equals(last, rank)
    match.same(dense_shape, reshape.inputs[1], leading, whole)


PATTERN = Pattern(("Reshape",), match_safe, order=1)

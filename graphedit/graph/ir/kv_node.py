"""Writes our two ops' nodes. ops/kernel/definitions.cc defines what is written here.

A lookup first enters a body as a draft: a node of its own whose inputs are its ids and its extras,
and whose `lookup` says the rest. Drafts are collapsed, inlined and merged before they are written.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from graphedit.core.tables import Location, Table, Target
from graphedit.graph.ir import build
from graphedit.graph.ir.index import Body, Node, Ref
from graphedit.graph.ir.op_defs import CHECK_OP, LOOKUP_OP

MODEL_FORMAT = 1
# Marks the node that gives a table's rows, pooled where the model pools them.
EMBEDDING_MARK = "_graphedit_embedding"
# Marks the constant that holds a delta's changed rows.
CHANGED_MARK = "_graphedit_changed"
_NO_BASE = Location("", "", "")


@dataclass(frozen=True)
class Lookup:
    """One lookup of a table, with all that the op is to do around it."""

    table: Table
    ids_dtype: tf.DType
    options: tuple[str, ...] = ()
    extra_dtypes: tuple[tf.DType, ...] = ()
    pooled_rank: int = 0  # The output's dimensions before the row; 0 if they are the ids'.
    default_id: int = 0
    max_norm: float = 0.0

    @property
    def dtype(self) -> tf.DType:
        return tf.as_dtype(self.table.dtype)

    @property
    def poolable(self) -> bool:
        return self.table.dtype == "float32" and len(self.table.row_shape) == 1


def add_draft(
    body: Body, root: str, lookup: Lookup, inputs: Sequence[Ref], controls: Sequence[str]
) -> Ref:
    rows = build.add(body, f"{root}/draft", LOOKUP_OP, inputs, controls, Trows=[lookup.dtype])
    body.nodes[rows.node].lookup = lookup
    return rows


def drafts(body: Body) -> list[Node]:
    return [node for node in body.nodes.values() if node.lookup]


def _shared_attrs(target: Target, locations: Sequence[Location]) -> dict[str, Any]:
    return {
        "format_version": MODEL_FORMAT,
        "version": target.stem,
        "url": target.url,
        "store": target.store,
        "timeout_ms": target.timeout_ms,
        "digest_keys": [location.digest_key for location in locations],
        "digests": [location.digest for location in locations],
    }


def add_check(body: Body, target: Target) -> str:
    placed = (where for p in target.placements.values() for where in (p.own, p.base) if where)
    versions = list({location.digest_key: location for location in placed}.values())
    return build.add(body, CHECK_OP, CHECK_OP, **_shared_attrs(target, versions)).node


def add_lookup_node(body: Body, group: Sequence[Node], target: Target, in_frame: bool) -> str:
    """One node that does the work of all these drafts, output by output."""
    lookups: list[Lookup] = [draft.lookup for draft in group]
    placements = [target.placements[lookup.table.name] for lookup in lookups]
    bases = [placement.base or _NO_BASE for placement in placements]
    name = body.fresh_name(LOOKUP_OP)
    # In a TensorFlow 1 loop a constant needs a control input to be part of it.
    anchor = [group[0].inputs[0].node] if in_frame else []
    constants: dict[object, Ref] = {}

    layouts: list[Ref] = []
    extras: list[Ref] = []
    extra_dtypes: list[tf.DType] = []
    for draft, lookup, placement in zip(group, lookups, placements, strict=True):
        layout = (0, lookup.pooled_rank, *lookup.table.row_shape), lookup.dtype
        if layout not in constants:
            constants[layout] = build.add(
                body, f"{name}/layout", "Const", (), anchor, **build.empty_attrs(*layout)
            )
        layouts.append(constants[layout])
        extras += draft.inputs[1:]
        extra_dtypes += lookup.extra_dtypes
        if placement.base:
            if (table := lookup.table.name) not in constants:
                attrs = {CHANGED_MARK: table, **build.constant_attrs(placement.changed, tf.uint8)}
                constants[table] = build.add(body, f"{name}/changed", "Const", (), anchor, **attrs)
            extras.append(constants[table])
            extra_dtypes.append(tf.uint8)

    return build.add(
        body,
        name,
        LOOKUP_OP,
        [*(draft.inputs[0] for draft in group), *layouts, *extras],
        [control for draft in group for control in draft.controls],
        Tids=[lookup.ids_dtype for lookup in lookups],
        Trows=[lookup.dtype for lookup in lookups],
        Textras=extra_dtypes,
        tables=[lookup.table.name for lookup in lookups],
        key_prefixes=[placement.own.key_prefix for placement in placements],
        base_key_prefixes=[base.key_prefix for base in bases],
        base_digest_keys=[base.digest_key for base in bases],
        base_digests=[base.digest for base in bases],
        stored_formats=[lookup.table.stored_format for lookup in lookups],
        table_rows=[lookup.table.rows for lookup in lookups],
        row_ranks=[len(lookup.table.row_shape) for lookup in lookups],
        row_dims=[size for lookup in lookups for size in lookup.table.row_shape],
        options=[",".join(lookup.options) for lookup in lookups],
        default_ids=[lookup.default_id for lookup in lookups],
        max_norms=[lookup.max_norm for lookup in lookups],
        **_shared_attrs(target, [placement.own for placement in placements]),
    ).node

"""Recognises Keras 3 counting negative ids from the end: where(ids < 0, ids + rows, ids)."""

import dataclasses

from graphedit.graph.ir.op_defs import LOOKUP_OP
from graphedit.graph.patterns.match import ADD, SELECT, Folded, Match, Pattern, require


def match_wrap(match: Match) -> Folded:
    lookup = match.root.lookup
    require(not lookup.options, "the lookup does more than gather")
    negative, shifted, ids = match.inputs(match.root.inputs[0], *SELECT)
    match.same(
        ids,
        match.with_constants(negative, "Less", 0),
        match.with_constants(shifted, ADD, lookup.table.rows),
    )
    return Folded(dataclasses.replace(lookup, options=("wrap",)), (ids,))


PATTERN = Pattern((LOOKUP_OP,), match_wrap, order=3)

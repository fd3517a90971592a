"""Frees lookups that only wait for each other because TensorFlow orders the uses of a resource.

Two calls that read one vocabulary run in turn, so each would pay its own round trip.
"""

import tensorflow as tf

from graphedit.graph.ir import build, schedule
from graphedit.graph.ir.calls import call_site
from graphedit.graph.ir.index import ARG, RETURN, Body
from graphedit.graph.ir.kv_node import drafts, round_trip_cost
from graphedit.graph.ir.model import Model
from graphedit.graph.ir.op_defs import LOOKUP_OP
from graphedit.graph.ir.op_kinds import ENTERS, FIND, GATHERS, SWITCHES, XLA_MODULE

_READS = {ARG, LOOKUP_OP, FIND, *GATHERS, "ReadVariableOp", "VariableShape", "LookupTableSizeV2"}
_HARMLESS = frozenset({*_READS, "Assert", "CheckNumerics"})


def defer_waits(model: Model, body: Body) -> None:
    """In a function that changes nothing, order decides only which error comes first. So its
    results wait for whatever a lookup waited for after another lookup."""
    if not body.function or body.find(*SWITCHES, *ENTERS):
        return
    rounds = schedule.depths(body, round_trip_cost)
    needed = body.ancestors(draft.name for draft in drafts(body))
    waiting = [body.nodes[name] for name in sorted(needed)]
    late = sorted({name for node in waiting for name in node.controls if rounds[name]})
    if not late or not _changes_nothing(model, body):
        return
    for node in waiting:
        body.rewire(node, controls=[name for name in node.controls if not rounds[name]])
    # A caller may prune a call's control outputs, but not what its results depend on.
    end, outputs = body.nodes[RETURN], body.header.signature.output_arg
    done = build.add(body, "graphedit/deferred", "NoOp", (), late).node
    results = [
        build.add(body, "graphedit/result", "Identity", [ref], [done], T=tf.as_dtype(arg.type))
        for ref, arg in zip(end.inputs, outputs, strict=True)
    ]
    body.rewire(end, results, [*end.controls, done])


def _changes_nothing(model: Model, body: Body) -> bool:
    stack, seen = [body], {body.name}
    while stack:
        body = stack.pop()
        for node in body.nodes.values():
            pure = node.op == XLA_MODULE and not node.attr("function_list").list.func
            known = pure or node.op in _HARMLESS or call_site(node, model.functions)
            if body.op_defs.is_stateful(node.op) and not known:
                return False
        stack += [model.functions[name] for name in model.callees(body) if name not in seen]
        seen.update(model.callees(body))
    return True

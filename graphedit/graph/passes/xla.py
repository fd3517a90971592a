"""XLA cannot compile our op, so lookups leave a jit_compile=True function, or it loses the flag."""

from collections.abc import Container

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from graphedit.graph.analysis.trace import function_names
from graphedit.graph.ir import build
from graphedit.graph.ir.calls import called
from graphedit.graph.ir.index import ARG, RETURN, Body, Node, Ref
from graphedit.graph.ir.kv_node import drafts
from graphedit.graph.ir.model import Model
from graphedit.graph.ir.op_kinds import XLA_MODULE

_FLAG = "_XlaMustCompile"
_READS = (
    ARG,
    "ReadVariableOp",
    "ResourceGather",
    "Assert",
    XLA_MODULE,
)  # Stateful, but they change nothing.


def is_compiled(body: Body) -> bool:
    return body.function is not None and _FLAG in body.header.attr and body.header.attr[_FLAG].b


def lift_lookups(model: Model, body: Body, holders: Container[str]) -> bool:
    """Turns `body` into its lookups and a call to a compiled rest. False if it only lost XLA."""
    lookups = drafts(body)
    needed = body.ancestors(node.name for node in lookups)
    nested = any(name in holders for name in model.callees(body))
    # What computes the ids runs on both sides, so it must give the same result twice.
    movable = not nested and all(_is_repeatable(body, body.nodes[name]) for name in needed)
    rest = body.copy(model.fresh_function_name(f"{body.name}_compiled")) if movable else None
    for key in (_FLAG, "_noinline"):
        if key in body.header.attr:
            del body.header.attr[key]
    if rest is None:
        return False

    for draft in lookups:
        _take_as_argument(rest, draft)
    model.functions[rest.name] = rest
    for name in [
        name for name, node in body.nodes.items() if name not in needed and node.op != ARG
    ]:
        body.remove(name)
    signature = rest.header.signature
    call = build.add(
        body,
        "compiled",
        "StatefulPartitionedCall",
        [*map(Ref, body.args), *(Ref(draft.name) for draft in lookups)],
        f=AttrValue(func={"name": rest.name}),
        Tin=[tf.as_dtype(arg.type) for arg in signature.input_arg],
        Tout=[tf.as_dtype(arg.type) for arg in signature.output_arg],
        **{_FLAG: True},
    ).node
    results = [Ref(call, output) for output in range(len(signature.output_arg))]
    body.add(build.make(RETURN, RETURN, results, [call]))
    return True


def _is_repeatable(body: Body, node: Node) -> bool:
    return bool(node.lookup) or node.op in _READS or not body.op_defs.is_stateful(node.op)


def _take_as_argument(rest: Body, draft: Node) -> None:
    name, dtype = rest.fresh_name("graphedit_rows"), draft.lookup.dtype
    rest.args.append(rest.add(build.make(name, ARG)).name)
    rest.header.signature.input_arg.add(name=name, type=dtype.as_datatype_enum)
    if "_input_shapes" in rest.header.attr:
        rest.header.attr["_input_shapes"].list.shape.add(unknown_rank=True)
    if draft.name in rest.nodes:  # It may have gone with a later lookup that only it fed.
        build.replace(rest, draft, "Identity", [Ref(name)], T=dtype)
        build.prune(rest, draft.sources())


def uncompile_calls(model: Model, body: Body, holders: Container[str]) -> list[str]:
    """Takes the flag off calls to functions that hold a lookup. Returns those functions."""
    affected = []
    for node in body.nodes.values():
        if node.attr(_FLAG).b and (
            held := [f for _, f in called(node, model.functions) if f in holders]
        ):
            build.set_attrs(node, **{_FLAG: None})
            affected += held
    return affected


def uncompile_objects(meta: MetaGraphDef, holders: Container[str]) -> None:
    """tf.saved_model.load would otherwise compile the restored function again."""
    for saved in meta.object_graph_def.nodes:
        if any(name in holders for name in function_names([saved])):
            spec = getattr(saved, saved.WhichOneof("kind")).function_spec
            if spec.jit_compile:
                spec.ClearField("jit_compile")

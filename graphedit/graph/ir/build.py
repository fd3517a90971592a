"""Making new nodes, and taking old ones out."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.tensor_pb2 import TensorProto

from graphedit.graph.ir.index import ARG, RETURN, Body, Node, Ref

_NEVER_PRUNED = frozenset({ARG, RETURN, "Placeholder", "VarHandleOp", "VariableV2", "Variable"})


def attr_value(value: Any) -> AttrValue:
    """Python's value as an attribute. A list takes the type of its first element."""
    if isinstance(value, AttrValue):
        return value
    many = isinstance(value, list)
    if many and not value:
        return AttrValue(list={})
    sample = value[0] if many else value
    field, convert = next(entry[1:] for entry in _FIELDS if isinstance(sample, entry[0]))
    if many:
        return AttrValue(list={field: [convert(item) for item in value]})
    return AttrValue(**{field: convert(value)})


_FIELDS: list[tuple[type, str, Any]] = [
    (bool, "b", bool),
    (int, "i", int),
    (float, "f", float),
    (str, "s", str.encode),
    (tf.DType, "type", lambda dtype: dtype.as_datatype_enum),
    (tf.TensorShape, "shape", tf.TensorShape.as_proto),
    (TensorProto, "tensor", lambda tensor: tensor),
]


def make(
    name: str, op: str, inputs: Sequence[Ref] = (), controls: Sequence[str] = (), /, **attrs: Any
) -> Node:
    proto = NodeDef(op=op, attr={key: attr_value(value) for key, value in attrs.items()})
    return Node(name, proto, inputs, controls)


def add(
    body: Body,
    stem: str,
    op: str,
    inputs: Sequence[Ref] = (),
    controls: Sequence[str] = (),
    /,
    **attrs: Any,
) -> Ref:
    return Ref(body.add(make(body.fresh_name(stem), op, inputs, controls, **attrs)).name)


def constant_attrs(value: Any, dtype: tf.DType) -> dict[str, Any]:
    return {"dtype": dtype, "value": tf.make_tensor_proto(value, dtype)}


def empty_attrs(shape: Sequence[int], dtype: tf.DType) -> dict[str, Any]:
    tensor = TensorProto(
        dtype=dtype.as_datatype_enum, tensor_shape=tf.TensorShape(shape).as_proto()
    )
    return {"dtype": dtype, "value": tensor}


def add_constant(
    body: Body, stem: str, value: Any, dtype: tf.DType, controls: Sequence[str] = ()
) -> Ref:
    return add(body, stem, "Const", (), controls, **constant_attrs(value, dtype))


def add_stand_in(body: Body, dtype: tf.DType, controls: Sequence[str] = ()) -> Ref:
    """A result that nobody reads. Its shape is unknown, so it contradicts no recorded one."""
    empty = add(body, "graphedit/empty", "Const", **empty_attrs((0,), dtype))
    attrs = {"dtype": dtype, "shape": tf.TensorShape(None)}
    return add(body, "graphedit/result", "PlaceholderWithDefault", [empty], controls, **attrs)


def replace(
    body: Body,
    old: Node,
    op: str,
    inputs: Sequence[Ref] = (),
    controls: Sequence[str] = (),
    /,
    **attrs: Any,
) -> Node:
    """Puts a new node under the old one's name and static shapes, so that its users stay valid."""
    if "_output_shapes" in old.proto.attr:
        attrs.setdefault("_output_shapes", old.attr("_output_shapes"))
    return body.add(make(old.name, op, inputs, controls, **attrs))


def set_attrs(node: Node, **attrs: Any) -> None:
    """Sets attributes; None removes one."""
    proto = node.edit()
    for key, value in attrs.items():
        if value is not None:
            proto.attr[key].CopyFrom(attr_value(value))
        elif key in proto.attr:
            del proto.attr[key]


def controls_without(body: Body, controls: Iterable[str], skipped: Collection[str]) -> list[str]:
    """Control inputs, with those in `skipped` giving way to their own."""
    kept, seen, stack = [], set(), list(controls)[::-1]
    while stack:
        if (name := stack.pop()) in seen:
            continue
        seen.add(name)
        if name in skipped:
            stack += body.nodes[name].controls
        else:
            kept.append(name)
    return kept


def bypass(body: Body, names: Collection[str]) -> None:
    """Ends every wait for these nodes, which must have no effect that anything could observe."""
    for user in {u.name: u for name in names for u in body.users(name)}.values():
        if any(control in names for control in user.controls):
            body.rewire(user, controls=controls_without(body, user.controls, names))


def remove_with_users(body: Body, names: Iterable[str]) -> None:
    """Removes nodes, all that depends on them, and what only they needed."""
    stack, needed = list(names), []
    while stack:
        if (name := stack.pop()) in body.nodes:
            stack += [user.name for user in body.users(name)]
            needed += body.remove(name).sources()
    prune(body, needed)


def prune(body: Body, names: Iterable[str]) -> None:
    """Removes those of these nodes that nothing uses any more, and so on upwards."""
    stack = list(names)
    while stack:
        node = body.nodes.get(stack.pop())
        if node and not body.is_used(node.name) and node.op not in _NEVER_PRUNED:
            stack += body.remove(node.name).sources()

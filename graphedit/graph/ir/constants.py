"""Works out the small integer and float tensors that do not depend on a request."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from graphedit.core.tables import Shape
from graphedit.graph.ir.index import ARG, Body, Node, Ref

Array = NDArray[Any]
SHAPE_READS: dict[str, Callable[[Shape], Any]] = {
    "Shape": list,
    "VariableShape": list,
    "Size": math.prod,
    "Rank": len,
}
_LARGEST = 4096  # Elements. Shapes, axes and counts are far smaller.
_DEEPEST = 24


def _strided_slice(node: Node, value: Array, begin: Array, end: Array, strides: Array) -> Any:
    if value.ndim != 1 or node.attr("ellipsis_mask").i or node.attr("new_axis_mask").i:
        raise ValueError("only a vector is sliced here")
    if node.attr("shrink_axis_mask").i:
        return value[begin.item()]
    start = None if node.attr("begin_mask").i else begin.item()
    return value[start : None if node.attr("end_mask").i else end.item() : strides.item()]


def _fill(_: Node, shape: Array, value: Array) -> Array:
    if math.prod(shape.tolist()) > _LARGEST:
        raise ValueError("too large")
    return np.full(shape, value)


_OPS: dict[str, Callable[..., Any]] = {
    "Identity": lambda _, x: x,
    "Cast": lambda node, x: x.astype(tf.as_dtype(node.attr("DstT").type).as_numpy_dtype),
    "Add": lambda _, x, y: x + y,
    "AddV2": lambda _, x, y: x + y,
    "Sub": lambda _, x, y: x - y,
    "FloorDiv": lambda _, x, y: x // y,
    "FloorMod": lambda _, x, y: x % y,
    "Sum": lambda node, x, axes: x.sum(tuple(axes.ravel()), keepdims=node.attr("keep_dims").b),
    "Pack": lambda node, *xs: np.stack(xs, node.attr("axis").i),
    "ExpandDims": lambda _, x, axis: np.expand_dims(x, axis.item()),
    "Fill": _fill,
    "StridedSlice": _strided_slice,
}


class Constants:
    """`shape_of` gives the true shape of a tensor that is a whole table."""

    def __init__(
        self, body: Body, shape_of: Callable[[Ref], Shape | None] = lambda _: None
    ) -> None:
        self._body, self._shape_of = body, shape_of
        self._known: dict[Ref, Array | None] = {}

    def value(self, ref: Ref, depth: int = 0) -> Array | None:
        if ref not in self._known:
            if depth > _DEEPEST or ref in self._body.fed:
                return None
            self._known[ref] = self._evaluate(self._body.nodes[ref.node], depth)
        return self._known[ref]

    def _evaluate(self, node: Node, depth: int) -> Array | None:
        if node.op == "Const":
            tensor = node.attr("value").tensor
            small = math.prod(dim.size for dim in tensor.tensor_shape.dim) <= _LARGEST
            return tf.make_ndarray(tensor) if small else None
        if node.op in SHAPE_READS:
            shape = self._shape_of(node.inputs[0])
            return None if shape is None else np.asarray(SHAPE_READS[node.op](shape))
        if node.op not in _OPS:
            return None
        operands = []
        for ref in node.inputs:
            if (operand := self.value(ref, depth + 1)) is None:
                return None
            operands.append(operand)
        try:
            with np.errstate(all="raise"):
                return np.asarray(_OPS[node.op](node, *operands))
        except (ValueError, IndexError, FloatingPointError):
            return None


def static_shape(body: Body, ref: Ref) -> tf.TensorShape:
    """The shape that the exporter recorded, which may be partly or wholly unknown."""
    node = body.nodes[ref.node]
    shapes, position = node.attr("_output_shapes").list.shape, ref.output
    if node.op == ARG and "_input_shapes" in body.header.attr:
        shapes, position = body.header.attr["_input_shapes"].list.shape, body.args.index(node.name)
    return tf.TensorShape(shapes[position] if position < len(shapes) else None)


def type_attr(node: Node, name: str, default: tf.DType = tf.int32) -> tf.DType:
    """TensorFlow 1 strips attributes that have their default value."""
    return tf.as_dtype(node.attr(name).type or default)

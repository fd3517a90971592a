"""Moves a gather in front of the work that makes its table from stored ones.

gather(normalise(table), ids) becomes normalise(gather(table, ids)), which reads the table by row.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from graphedit.graph.analysis.trace import Trace
from graphedit.graph.ir import build
from graphedit.graph.ir.calls import call_site, called
from graphedit.graph.ir.constants import SHAPE_READS, Constants, static_shape, type_attr
from graphedit.graph.ir.flow import Frame
from graphedit.graph.ir.index import ARG, Body, Node, Ref
from graphedit.graph.ir.op_kinds import ENTERS, SEGMENT_READS, SWITCHES
from graphedit.graph.passes import xla
from graphedit.graph.passes.inline import inline_calls
from graphedit.graph.passes.replace import positions
from graphedit.graph.patterns.joined import Run, row_runs
from graphedit.graph.patterns.rowwise import row_inputs

_DEEPEST = 64


@dataclass(frozen=True)
class _Rows:
    """How a tensor's rows are made: from its node's inputs, from runs, or (with neither) given."""

    ref: Ref
    inputs: tuple[tuple[int, "_Rows"], ...] = ()
    runs: tuple[tuple[Run, "_Rows | None"], ...] = ()
    stored: bool = False  # Some of them come from a variable or a large constant.

    def __hash__(self) -> int:
        return hash(self.ref)


class _Reader:
    """Works out `_Rows` in one frame, and notes the functions whose walls are in the way."""

    def __init__(self, frame: Frame, functions: dict[str, Body]) -> None:
        self.frame, self.body, self._functions = frame, frame.body, functions
        self.constants, self.walls = Constants(frame.body, frame.shape_of), set[str]()
        self._known: dict[Ref, _Rows] = {}
        self.results: list[Ref] = []  # Of inlined calls, on the way from a gather to its table.

    def shape(self, ref: Ref) -> tf.TensorShape:
        if (stored := self.frame.shape_of(ref)) and min(stored) >= 0:
            return tf.TensorShape(stored)
        value = self.constants.value(ref)
        return static_shape(self.body, ref) if value is None else tf.TensorShape(value.shape)

    def rows(self, ref: Ref, depth: int = 0) -> _Rows:
        if ref not in self._known:
            self._known[ref] = self._rows(ref, depth + 1)
        return self._known[ref]

    def _rows(self, ref: Ref, depth: int) -> _Rows:
        node, shape = self.body.nodes[ref.node], self.shape(ref)
        if self.frame.carrier(ref):
            return _Rows(ref, stored=True)
        if depth > _DEEPEST or ref in self.body.fed or not (shape.rank and shape[0]):
            return _Rows(ref)
        if node.op == ARG:
            self.walls.add(self.body.name)
        elif call_site(node, self._functions):
            self.walls.update(name for _, name in called(node, self._functions))
        elif node.op == "IdentityN":
            self.results.append(ref)
            return self.rows(node.inputs[ref.output], depth)
        elif not isinstance(found := row_inputs(node, self.shape, self.constants), str):
            inputs = tuple((at, self.rows(node.inputs[at], depth)) for at in found)
            if any(rows.stored for _, rows in inputs):
                return _Rows(ref, inputs=inputs, stored=True)
        elif not isinstance(cut := row_runs(node, self.shape, self.constants), str):
            runs = tuple((run, run.table and self.rows(run.table, depth)) for run in cut)
            if any(rows and rows.stored for _, rows in runs):
                return _Rows(ref, runs=runs, stored=True)
        return _Rows(ref)


def hoist_gathers(trace: Trace) -> bool:
    """Edits the traced model, and says whether it did."""
    model, walls = trace.model, set[str]()
    found: defaultdict[tuple[str, str], set[_Rows]] = defaultdict(set)
    readers: dict[str, _Reader] = {}
    for frame in trace.frames.values():
        reader = _Reader(frame, model.functions)
        gathers = frame.body.find("Gather", "GatherV2", *SEGMENT_READS)
        for node in gathers if frame.values or frame.asked else ():
            if (
                node.name in trace.live(frame)
                and not frame.carrier(node.inputs[0])
                and _by_row(node, reader)
            ):
                found[frame.body.name, node.name].add(reader.rows(node.inputs[0]))
                readers[frame.body.name] = reader
        walls |= reader.walls if frame.asked else set()
    changed = False
    for (name, gather), ways in found.items():
        # A function that several callers share must look the same to each.
        if len(ways) == 1 and (rows := ways.pop()).stored:
            _Hoisting(readers[name], readers[name].body.nodes[gather]).replace(rows)
            changed = True
    if changed:
        return True
    walls = {name for name in walls if not xla.is_compiled(model.functions[name])}
    bodies = [b for b in model.bodies() if b.function or not model.meta.object_graph_def.nodes]
    inlined = set().union(*(inline_calls(model, body, walls) for body in bodies if walls))
    model.drop_uncalled(inlined)
    return bool(inlined)


def _by_row(gather: Node, reader: _Reader) -> bool:
    shape = reader.shape(gather.inputs[0])
    axis = reader.constants.value(gather.inputs[2]) if gather.op == "GatherV2" else 0
    plain = shape.is_fully_defined() and not gather.attr("batch_dims").i
    return bool(plain and axis is not None and axis in (0, -shape.rank))


class _Hoisting:
    """Builds one gather's result anew, for its ids as a vector, so that every axis stays put."""

    def __init__(self, reader: _Reader, gather: Node) -> None:
        self.reader, self.body, self.gather = reader, reader.body, gather
        self.dtype = type_attr(gather, "Tidx" if gather.op in SEGMENT_READS else "Tindices")
        # In a TensorFlow 1 loop or branch, a constant must wait for a node that is in it.
        self.given = self.add("Identity", gather.inputs[1], controls=gather.controls, T=self.dtype)
        self.made: dict[tuple[Ref, Ref], Ref] = {}
        self.passed: list[Ref] = []

    def add(self, op: str, *inputs: Ref, controls: Any = (), **attrs: Any) -> Ref:
        return build.add(self.body, f"{self.gather.name}/{op}", op, inputs, controls, **attrs)

    def constant(self, value: Any, dtype: tf.DType = tf.int64) -> Ref:
        return self.add("Const", controls=[self.given.node], **build.constant_attrs(value, dtype))

    def reshape(self, tensor: Ref, shape: Ref, dtype: tf.DType) -> Ref:
        return self.add("Reshape", tensor, shape, T=dtype, Tshape=tf.int64)

    def replace(self, rows: _Rows) -> None:
        body, gather, shape = self.body, self.gather, self.reader.shape(rows.ref)
        dtype = self._dtype(rows.ref)
        ids = self.add("Cast", self.given, SrcT=self.dtype, DstT=tf.int64)
        result = self._rows(rows, self.reshape(ids, self.constant([-1]), tf.int64))
        if gather.op in SEGMENT_READS:
            places = positions(body, gather.name, self.given, self.dtype)
            body.rewire(gather, [result, places, *gather.inputs[2:]])
        else:
            parts = (
                self.add("Shape", ids, T=tf.int64, out_type=tf.int64),
                self.constant(list(shape[1:])),
            )
            whole = self.add("ConcatV2", *parts, self.constant(0, tf.int32), T=tf.int64, N=2)
            build.replace(body, gather, "Identity", [self.reshape(result, whole, dtype)], T=dtype)
        for ref in self.passed:  # Whoever asks for its shape would keep it being computed.
            for user in body.users(ref.node):
                if user.op in SHAPE_READS and (known := self.reader.shape(ref)).is_fully_defined():
                    value = SHAPE_READS[user.op](tuple(known))
                    attrs = build.constant_attrs(value, type_attr(user, "out_type"))
                    if not body.find(*SWITCHES, *ENTERS):
                        build.replace(body, user, "Const", (), user.controls, **attrs)
        build.prune(body, [gather.inputs[0].node, *(ref.node for ref in self.passed)])
        for ref in self.reader.results:  # Waiting for a call must not keep its result alive.
            node = body.nodes.get(ref.node)
            if (
                node
                and all(ref not in user.inputs for user in body.users(ref.node))
                and ref.node not in body.pinned
            ):
                inputs, old = list(node.inputs), node.inputs[ref.output]
                inputs[ref.output] = build.add_stand_in(body, self._dtype(ref))
                body.rewire(node, inputs)
                build.prune(body, [old.node])

    def _dtype(self, ref: Ref) -> tf.DType:
        if carrier := self.reader.frame.carrier(ref):
            return carrier.dtype
        node = self.body.nodes[ref.node]
        if node.op == ARG:
            return tf.as_dtype(
                self.body.header.signature.input_arg[self.body.args.index(node.name)].type
            )
        return tf.as_dtype(self.body.op_defs.output_type(node.proto, ref.output))

    def _rows(self, rows: _Rows, ids: Ref) -> Ref:
        if (key := (rows.ref, ids)) in self.made:
            return self.made[key]
        node = self.body.nodes[rows.ref.node]
        if rows.runs:
            result = self._joined(rows, ids)
        elif rows.inputs:
            inputs = dict(enumerate(node.inputs)) | {
                at: self._rows(r, ids) for at, r in rows.inputs
            }
            name = self.body.fresh_name(f"{self.gather.name}/{node.op}")
            twin = self.body.add(Node(name, node.proto, list(inputs.values()), node.controls))
            build.set_attrs(twin, _output_shapes=None, _class=None)
            if node.op == "EnsureShape":
                build.set_attrs(twin, shape=tf.TensorShape(None))
            result = Ref(name)
        else:
            attrs = {"Tparams": self._dtype(rows.ref), "Tindices": tf.int64, "Taxis": tf.int32}
            result = self.add("GatherV2", rows.ref, ids, self.constant(0, tf.int32), **attrs)
        self.passed += [rows.ref] * bool(rows.runs or rows.inputs)
        return self.made.setdefault(key, result)

    def _joined(self, rows: _Rows, ids: Ref) -> Ref:
        """Every run is asked for every id, clipped to its range, and the right answer is chosen."""
        shape, dtype = self.reader.shape(rows.ref), self._dtype(rows.ref)
        ids, start, parts = self._checked(ids, shape[0]), 0, []
        for run, source in rows.runs:
            bounds = self.constant(run.first), self.constant(run.first + run.length - 1)
            shifted = self.add("AddV2", ids, self.constant(run.first - start), T=tf.int64)
            own = self.add("ClipByValue", shifted, *bounds, T=tf.int64)
            parts.append((start, self._rows(source, own) if source else self.constant(0, dtype)))
            start += run.length
        column = self.reshape(ids, self.constant([-1] + [1] * (shape.rank - 1)), tf.int64)
        result = parts[0][1]
        for start, part in parts[1:]:
            reached = self.add("GreaterEqual", column, self.constant(start), T=tf.int64)
            result = self.add("SelectV2", reached, part, result, T=dtype)
        return result

    def _checked(self, ids: Ref, count: int) -> Ref:
        """Clipping would hide an id that is out of range."""
        clipped = self.add(
            "ClipByValue", ids, self.constant(0), self.constant(count - 1), T=tf.int64
        )
        fine = self.add(
            "All", self.add("Equal", ids, clipped, T=tf.int64), self.constant(0, tf.int32)
        )
        text = self.constant(f"an id is not in [0, {count}):", tf.string)
        check = self.add("Assert", fine, text, ids, T=[tf.string, tf.int64])
        if self.body.function:
            self.body.header.signature.is_stateful = True
        return self.add("Identity", ids, controls=[check.node], T=tf.int64)

"""An editable index over a graph or a function. The protos that it was built from never change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensorflow.core.framework import function_pb2, graph_pb2
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef

from graphedit.graph.ir.op_defs import OpDefs

# A function's arguments and results are nodes too, so that passes need no special cases.
ARG = "_Arg"
RETURN = "<return>"
BACK_EDGES = frozenset({"NextIteration", "RefNextIteration"})
_NO_ATTR = AttrValue()


class Ref(NamedTuple):
    """One output of a node."""

    node: str
    output: int = 0

    @staticmethod
    def parse(name: str) -> Ref:
        node, _, output = name.lstrip("^").partition(":")
        return Ref(node, int(output or 0))


class Node:
    """A node's name and edges, over a proto that holds the rest and may be shared with copies."""

    __slots__ = ("controls", "inputs", "lookup", "name", "op", "proto")

    def __init__(
        self, name: str, proto: NodeDef, inputs: Sequence[Ref] = (), controls: Sequence[str] = ()
    ) -> None:
        self.name, self.proto = name, proto
        self.op: str = proto.op
        self.inputs, self.controls = tuple(inputs), tuple(dict.fromkeys(controls))
        self.lookup: Any = None  # A kv_node.Lookup, on a KvLookup node that is not yet merged.

    def attr(self, name: str) -> AttrValue:
        """Zero where the attribute is absent. Indexing the proto's map would insert it."""
        return self.proto.attr.get(name, _NO_ATTR)

    def edit(self) -> NodeDef:
        """A private copy of the proto, to change."""
        shared, self.proto = self.proto, NodeDef()
        self.proto.CopyFrom(shared)
        return self.proto

    def sources(self) -> list[str]:
        return [*(ref.node for ref in self.inputs), *self.controls]

    def copy(self) -> Node:
        twin = Node(self.name, self.proto, self.inputs, self.controls)
        twin.lookup = self.lookup
        return twin


class Body:
    """The top-level graph (`function` is None) or one function, with who uses each node."""

    def __init__(self, op_defs: OpDefs, function: function_pb2.FunctionDef | None) -> None:
        self.op_defs = op_defs
        self.function = function  # Its signature and attributes only.
        self.nodes: dict[str, Node] = {}
        self.args: list[str] = []
        self.pinned: frozenset[str] = frozenset()  # Nodes that are named from outside.
        self.spared: frozenset[str] = frozenset()  # Nodes to keep even if nothing uses them.
        self.fed: frozenset[Ref] = frozenset()  # Tensors whose value a signature supplies.
        # Why a node that gathers out of sight keeps one of its inputs in the model.
        self.obstacles: dict[tuple[str, Ref], str] = {}
        self._users: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._serial = 0

    @classmethod
    def of_graph(cls, graph: graph_pb2.GraphDef, op_defs: OpDefs) -> Body:
        body = cls(op_defs, None)
        body._read(graph.node, Ref.parse)
        return body

    @classmethod
    def of_function(cls, function: function_pb2.FunctionDef, op_defs: OpDefs) -> Body:
        body = cls(op_defs, _header(function))
        protos = {proto.name: proto for proto in function.node_def}

        def parse(name: str) -> Ref:
            node, *output = name.split(":")
            if not output:
                return Ref(node)
            offset = int(output[1]) if len(output) > 1 else 0
            return Ref(node, op_defs.first_output(protos[node], output[0]) + offset)

        for arg in function.signature.input_arg:
            body.args.append(body.add(Node(arg.name, NodeDef(op=ARG))).name)
        body._read(function.node_def, parse)
        results = [parse(function.ret[arg.name]) for arg in function.signature.output_arg]
        body.add(Node(RETURN, NodeDef(op=RETURN), results, sorted(function.control_ret.values())))
        return body

    def _read(self, protos: Iterable[NodeDef], parse: Callable[[str], Ref]) -> None:
        for proto in protos:
            names = list(proto.input)
            inputs = [parse(name) for name in names if name[0] != "^"]
            self.add(
                Node(proto.name, proto, inputs, [name[1:] for name in names if name[0] == "^"])
            )

    @property
    def name(self) -> str:
        return self.function.signature.name if self.function else ""

    @property
    def header(self) -> function_pb2.FunctionDef:
        assert self.function is not None, "the top-level graph has no signature"
        return self.function

    def describe(self, node: Node) -> str:
        where = f" in function {self.name!r}" if self.function else ""
        return f"{node.op} node {node.name!r}{where}"

    def copy(self, name: str | None = None) -> Body:
        twin = Body(self.op_defs, _header(self.function) if self.function else None)
        if name:
            twin.header.signature.name = name
        twin.args, twin.pinned, twin.fed = list(self.args), self.pinned, self.fed
        for node in self.nodes.values():
            twin.add(node.copy())
        return twin

    def users(self, name: str) -> list[Node]:
        return [self.nodes[user] for user in self._users.get(name, ())]

    def is_used(self, name: str) -> bool:
        return bool(self._users.get(name)) or name in self.pinned or name in self.spared

    def find(self, *ops: str) -> list[Node]:
        return [node for node in self.nodes.values() if node.op in ops]

    def fresh_name(self, stem: str) -> str:
        name = stem
        while name in self.nodes:
            self._serial += 1
            name = f"{stem}_{self._serial}"
        return name

    def add(self, node: Node) -> Node:
        """Adds a node, or takes the place of the one with its name."""
        if node.name in self.nodes:
            self._unlink(self.nodes[node.name])
        self.nodes[node.name] = node
        for source in node.sources():
            self._users[source][node.name] = None
        return node

    def rewire(
        self, node: Node, inputs: Sequence[Ref] | None = None, controls: Sequence[str] | None = None
    ) -> None:
        self._unlink(node)
        node.inputs = node.inputs if inputs is None else tuple(inputs)
        node.controls = node.controls if controls is None else tuple(dict.fromkeys(controls))
        self.add(node)

    def remove(self, name: str) -> Node:
        self._unlink(self.nodes[name])
        return self.nodes.pop(name)

    def _unlink(self, node: Node) -> None:
        for source in node.sources():
            self._users[source].pop(node.name, None)

    def ancestors(self, names: Iterable[str], stop: frozenset[Ref] = frozenset()) -> set[str]:
        """These nodes and all that they need, unless it is supplied as one of `stop`."""
        found, stack = set(), list(names)
        while stack:
            if (name := stack.pop()) not in found:
                found.add(name)
                node = self.nodes[name]
                stack += [ref.node for ref in node.inputs if ref not in stop]
                stack += node.controls
        return found

    def running(self) -> set[str]:
        """The nodes of a function that run whenever it does."""
        stateful = (name for name, node in self.nodes.items() if self.op_defs.is_stateful(node.op))
        return self.ancestors([RETURN, *stateful])

    def in_order(self, after: Mapping[str, Sequence[str]] | None = None) -> Iterator[Node]:
        """Every node after its sources, back edges aside, and after what `after` lists for it."""
        seen: set[str] = set()
        stack = [(name, False) for name in reversed(self.nodes)]
        while stack:
            name, ready = stack.pop()
            node = self.nodes[name]
            if ready:
                yield node
            elif name not in seen:
                seen.add(name)
                stack.append((name, True))
                earlier = [s for s in node.sources() if self.nodes[s].op not in BACK_EDGES]
                earlier += (after or {}).get(name, ())
                stack += [(source, False) for source in earlier if source not in seen]

    def write_graph(self, graph: graph_pb2.GraphDef) -> None:
        self._write(graph.node, lambda ref: f"{ref.node}:{ref.output}" if ref.output else ref.node)

    def write_function(self, function: function_pb2.FunctionDef) -> None:
        def spell(ref: Ref) -> str:
            node = self.nodes[ref.node]
            if node.op == ARG:
                return ref.node
            return f"{ref.node}:{self.op_defs.output_name(node.proto, ref.output)}"

        function.CopyFrom(self.header)
        self._write(function.node_def, spell)
        results = self.nodes[RETURN]
        for arg, ref in zip(function.signature.output_arg, results.inputs, strict=True):
            function.ret[arg.name] = spell(ref)
        function.signature.control_output[:] = results.controls
        function.control_ret.update({name: name for name in results.controls})

    def _write(self, protos: Any, spell: Callable[[Ref], str]) -> None:
        for node in self.nodes.values():
            if node.op not in (ARG, RETURN):
                proto = protos.add()
                proto.CopyFrom(node.proto)
                proto.name = node.name
                proto.input[:] = [*map(spell, node.inputs), *(f"^{c}" for c in node.controls)]


def _header(function: function_pb2.FunctionDef) -> function_pb2.FunctionDef:
    return function_pb2.FunctionDef(
        signature=function.signature,
        attr=function.attr,
        arg_attr=function.arg_attr,
        resource_arg_unique_id=function.resource_arg_unique_id,
    )

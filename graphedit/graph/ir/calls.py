"""Nodes that run functions, described as data."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from graphedit.graph.ir.index import Node


@dataclass(frozen=True)
class CallSite:
    """How an op passes its inputs to the functions that it runs."""

    functions: tuple[str, ...]  # The attributes that name them.
    first_arg: int = 0  # The node's input that becomes each function's first argument.
    kind: str = "call"


_PLAIN = CallSite(("f",))
_IF = CallSite(("then_branch", "else_branch"), 1, "branch")
_CASE = CallSite(("branches",), 1, "branch")
_WHILE = CallSite(("cond", "body"), 0, "loop")
_CALL_SITES = {
    "PartitionedCall": _PLAIN,
    "StatefulPartitionedCall": _PLAIN,
    "If": _IF,
    "StatelessIf": _IF,
    "Case": _CASE,
    "StatelessCase": _CASE,
    "While": _WHILE,
    "StatelessWhile": _WHILE,
    "BatchFunction": CallSite(("f",), 0, "batch"),
}


class Slot(NamedTuple):
    """Where a node names a function: an attribute and a place in its list, or (for "") its op."""

    attr: str
    position: int = -1


def call_site(node: Node, functions: Container[str]) -> CallSite | None:
    return CallSite(("",)) if node.op in functions else _CALL_SITES.get(node.op)


def called(node: Node, functions: Container[str]) -> Iterator[tuple[Slot, str]]:
    """Every function that the node names, whether or not its op is one that we know."""
    if node.op in functions:
        yield Slot(""), node.op
    for key in node.proto.attr:
        value = node.proto.attr[key]
        kind = value.WhichOneof("value")
        if kind == "func" and value.func.name in functions:
            yield Slot(key), value.func.name
        elif kind == "list":
            for position, function in enumerate(value.list.func):
                if function.name in functions:
                    yield Slot(key, position), function.name


def retarget(node: Node, slot: Slot, function: str) -> None:
    proto = node.edit()
    if not slot.attr:
        node.op = proto.op = function
    elif slot.position < 0:
        proto.attr[slot.attr].func.name = function
    else:
        proto.attr[slot.attr].list.func[slot.position].name = function

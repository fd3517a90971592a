"""Recognising a subgraph by walking back from its last node."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np

from graphedit.graph.constants import Array, Constants
from graphedit.graph.index import Body, Node, Ref

ADD = ("Add", "AddV2")
SELECT = ("Select", "SelectV2")


class NoMatchError(Exception):
    """The graph differs from the pattern."""


def require(holds: object) -> None:
    if not holds:
        raise NoMatchError


class Match:
    """One attempt. Each method raises NoMatchError, or notes the nodes that it has seen."""

    def __init__(self, body: Body, constants: Constants, root: Node) -> None:
        self.body, self.constants, self.root = body, constants, root
        self.nodes: dict[str, Node] = {root.name: root}

    def resolve(self, ref: Ref) -> Ref:
        """Looks through Identity nodes that do nothing else."""
        while (node := self.body.nodes[ref.node]).op == "Identity":
            if node.controls or ref in self.body.fed:
                break
            ref = node.inputs[0]
        return ref

    def op_of(self, ref: Ref) -> str:
        return self.body.nodes[self.resolve(ref).node].op

    def node(self, ref: Ref, *ops: str, output: int = 0) -> Node:
        """The node that makes `ref`, as its output number `output`."""
        while True:
            node = self.body.nodes[ref.node]
            require(ref not in self.body.fed)
            if node.op != "Identity":
                break
            if node.controls:
                self.nodes[node.name] = node
            ref = node.inputs[0]
        require(node.op in ops and ref.output == output)
        self.nodes[node.name] = node
        return node

    def inputs(self, ref: Ref, *ops: str) -> tuple[Ref, ...]:
        return self.node(ref, *ops).inputs

    def same(self, first: Ref, *others: Ref) -> None:
        require(all(self.resolve(other) == self.resolve(first) for other in others))

    def value(self, ref: Ref) -> Array:
        value = self.constants.value(ref)
        if value is None:
            raise NoMatchError
        return value

    def scalar(self, ref: Ref) -> Any:
        value = self.value(ref)
        require(value.ndim == 0)
        return value.item()

    def equals(self, ref: Ref, expected: Any) -> None:
        require(np.array_equal(self.value(ref), expected))

    def with_constants(self, ref: Ref, ops: str | tuple[str, ...], *expected: Any) -> Ref:
        """The first input of a node whose other inputs are these constants."""
        first, *others = self.inputs(ref, *((ops,) if isinstance(ops, str) else ops))
        require(len(others) == len(expected))
        for other, value in zip(others, expected, strict=True):
            self.equals(other, value)
        return first

    def shape_of(self, ref: Ref, *tensors: Ref) -> None:
        """`ref` is the shape of one of `tensors`."""
        require(self.resolve(self.inputs(ref, "Shape")[0]) in map(self.resolve, tensors))

    def concat(self, ref: Ref) -> tuple[Ref, Ref]:
        """The halves of a shape that is joined from two."""
        *halves, axis = self.inputs(ref, "ConcatV2")
        self.equals(axis, 0)
        require(len(halves) == 2)
        return halves[0], halves[1]

    def controls(self) -> list[str]:
        """What the matched nodes wait for, apart from each other."""
        inner = self.inner()
        waits = (control for node in self.nodes.values() for control in node.controls)
        return [name for name in waits if name not in inner]

    def inner(self) -> dict[str, Node]:
        """The matched nodes before the root, with the Identity nodes that hang from them."""
        inner = {name: node for name, node in self.nodes.items() if node is not self.root}
        stack = list(inner)
        while stack:
            name = stack.pop()
            for user in self.body.users(name):
                follows = user.op == "Identity" and user.inputs[0].node == name
                if follows and user.name not in inner:
                    inner[user.name] = user
                    stack.append(user.name)
        return inner

    def require_private(self, live: Container[str], only: Container[str] | None = None) -> None:
        """Nothing else that runs reads the inner nodes, or those of them in `only`."""
        inner = self.inner()
        for name, node in inner.items():
            while node.op == "Identity" and node.name not in self.nodes:
                node = self.body.nodes[node.inputs[0].node]
            if only is not None and node.name not in only:
                continue
            require(name not in self.body.pinned)
            for user in self.body.users(name):
                if user.name in inner or user is self.root or user.name not in live:
                    continue
                # In a flat graph a control edge may also place a node in a loop or a branch.
                require(self.body.function and all(ref.node != name for ref in user.inputs))

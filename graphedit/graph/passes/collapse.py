"""Folds the nodes around a draft lookup into it, where they match a pattern exactly."""

import functools
import importlib
import pkgutil
from collections.abc import Container

from graphedit.graph import patterns
from graphedit.graph.ir import build
from graphedit.graph.ir.constants import Constants
from graphedit.graph.ir.index import Body, Node
from graphedit.graph.ir.kv_node import EMBEDDING_MARK, add_draft
from graphedit.graph.ir.op_kinds import SEGMENT_OPS
from graphedit.graph.patterns.match import Match, Pattern

# TensorFlow's own result for these depends on its build, in the last bit.
_BUILD_DEPENDENT = frozenset({"weighted", "clip"})
_LONGEST_WAY_TO_POOLING = 8  # Nodes from the rows, through clipping and weighting.


@functools.cache
def _patterns() -> list[Pattern]:
    """Each module in patterns/ may define one."""
    found = pkgutil.iter_modules(patterns.__path__, f"{patterns.__name__}.")
    modules = (importlib.import_module(module.name) for module in found)
    return sorted((m.PATTERN for m in modules if hasattr(m, "PATTERN")), key=lambda p: p.order)


def collapse(body: Body, live: Container[str], exact: bool) -> list[str]:
    """Returns why each pooled lookup that stays apart does so.

    With `exact`, leaves alone what might not come out bit for bit the same on every build.
    """
    constants, claimed, refusals = Constants(body), set[str](), []
    for pattern in _patterns():
        inner: dict[str, Node] = {}
        for root in (node for op in pattern.roots for node in body.find(op)):
            if root.name in claimed or root.name not in live:
                continue
            match = Match(body, constants, root)
            if isinstance(found := match.attempt(pattern.match, live), str):
                refusals += [f"{table}: {found}" for table in _pooled_table(match)]
                continue
            lookup, inputs = found
            claimed.update(nodes := match.inner())
            mark = {} if root.lookup else {EMBEDDING_MARK: lookup.table.name}
            if exact and _BUILD_DEPENDENT.intersection(lookup.options):
                for node in nodes.values():
                    build.set_attrs(node, **{EMBEDDING_MARK: None})
                build.set_attrs(root, **mark)
                refusals.append(f"{lookup.table.name}: the model prints floats to their last bit")
                continue
            rows = add_draft(body, root.name, lookup, inputs, match.controls())
            build.replace(body, root, "Identity", [rows], T=lookup.dtype, **mark)
            inner.update(nodes)
        build.bypass(body, inner)
        build.remove_with_users(body, inner)
    return refusals


def _pooled_table(match: Match) -> list[str]:
    """The table, if a refused attempt was at its pooling. Most attempts are at unrelated nodes."""
    node = match.root
    if node.op in (*SEGMENT_OPS, "SegmentSum"):
        for _ in range(_LONGEST_WAY_TO_POOLING):
            node = (
                match.body.nodes[node.inputs[0].node] if node.inputs and not node.lookup else node
            )
        return [node.lookup.table.name] if node.lookup else []
    return [n.lookup.table.name for n in match.nodes.values() if n.lookup and n is not node]

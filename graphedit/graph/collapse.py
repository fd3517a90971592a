"""Folds the nodes around a draft lookup into it, where they match a pattern exactly."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Container

from graphedit.graph import build
from graphedit.graph.constants import Constants
from graphedit.graph.index import Body, Node, Ref
from graphedit.graph.kv_node import EMBEDDING_MARK, add_draft, drafts
from graphedit.graph.match import ADD, SELECT, Match, NoMatchError
from graphedit.graph.pooled import POOLED_ROOTS, Pooled, match_pooled
from graphedit.graph.safe import match_safe

# TensorFlow's own result for these depends on its build, in the last bit.
_BUILD_DEPENDENT = frozenset({"weighted", "clip"})


def collapse(body: Body, live: Container[str], exact: bool) -> None:
    """With `exact`, leaves alone what might not come out bit for bit the same on every build."""
    constants = Constants(body)
    collapser = _Collapser(body, constants, live, exact)
    collapser.run(body.find("Reshape"), match_safe)
    # A division first: the SegmentSum before it would match too, as a plain sum.
    roots = sorted(body.find(*POOLED_ROOTS), key=lambda node: node.op == "SegmentSum")
    collapser.run(roots, lambda match: match_pooled(match, Ref(match.root.name)))
    for draft in drafts(body):
        if not draft.lookup.options:
            with contextlib.suppress(NoMatchError):
                _absorb_wrapping(Match(body, constants, draft), live)


class _Collapser:
    def __init__(self, body: Body, constants: Constants, live: Container[str], exact: bool) -> None:
        self.body, self.constants, self.live, self.exact = body, constants, live, exact
        self.claimed: set[str] = set()

    def run(self, roots: list[Node], pattern: Callable[[Match], Pooled]) -> None:
        inner: dict[str, Node] = {}
        for root in roots:
            if root.name in self.claimed or root.name not in self.live:
                continue
            match = Match(self.body, self.constants, root)
            try:
                lookup, inputs = pattern(match)
                match.require_private(self.live)
            except NoMatchError:
                continue
            found = match.inner()
            self.claimed.update(found)
            mark = {EMBEDDING_MARK: lookup.table.name}
            if self.exact and _BUILD_DEPENDENT.intersection(lookup.options):
                for node in found.values():
                    build.set_attrs(node, **{EMBEDDING_MARK: None})
                build.set_attrs(root, **mark)
                continue
            rows = add_draft(self.body, root.name, lookup, inputs, match.controls())
            build.replace(self.body, root, "Identity", [rows], T=lookup.dtype, **mark)
            inner.update(found)
        build.bypass(self.body, inner)
        build.remove_with_users(self.body, inner)


def _absorb_wrapping(match: Match, live: Container[str]) -> None:
    """Keras 3 counts negative ids from the end: where(ids < 0, ids + rows, ids)."""
    draft = match.root
    negative, shifted, ids = match.inputs(draft.inputs[0], *SELECT)
    match.same(
        ids,
        match.with_constants(negative, "Less", 0),
        match.with_constants(shifted, ADD, draft.lookup.table.rows),
    )
    match.require_private(live)
    old = draft.inputs[0].node
    draft.lookup = dataclasses.replace(draft.lookup, options=("wrap",))
    match.body.rewire(draft, [ids], match.controls())
    build.prune(match.body, [old])

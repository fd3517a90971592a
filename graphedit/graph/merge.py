"""Joins a body's draft lookups into as few nodes as their dependencies allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from graphedit.graph import schedule
from graphedit.graph.calls import call_site, called
from graphedit.graph.index import RETURN, Body, Node, Ref
from graphedit.graph.kv_node import add_lookup_node, drafts
from graphedit.graph.model import Model
from graphedit.graph.op_defs import LOOKUP_OP
from graphedit.graph.signatures import served_names
from graphedit.tables import Target


def merge_drafts(body: Body, target: Target, reaches: Sequence[set[str]]) -> None:
    """Lookups merge if neither needs the other, and they always run together: in the same loop and
    branch, and for the same signatures (`reaches` holds the nodes that each signature runs)."""
    rounds = schedule.depths(body, lambda node: int(node.op == LOOKUP_OP))
    conditions = schedule.conditions(body)
    groups: defaultdict[object, list[Node]] = defaultdict(list)
    for draft in drafts(body):
        signatures = tuple(draft.name in reach for reach in reaches)
        groups[rounds[draft.name], conditions[draft.name], signatures].append(draft)

    outputs: dict[str, Ref] = {}
    for group in groups.values():
        name = add_lookup_node(body, group, target, in_frame=bool(conditions[group[0].name]))
        outputs.update({draft.name: Ref(name, output) for output, draft in enumerate(group)})
    for user in {user.name: user for name in outputs for user in body.users(name)}.values():
        inputs = [outputs.get(ref.node, ref) for ref in user.inputs]
        body.rewire(user, inputs, [outputs.get(name, Ref(name)).node for name in user.controls])
    for name in outputs:
        body.remove(name)


def round_trips(model: Model) -> dict[str, tuple[int, bool]]:
    """For each signature, its longest chain of lookups, and whether a loop repeats any of them."""
    trips: dict[str, int] = {}
    loops: dict[str, bool] = {}

    def cost(node: Node) -> int:
        counts = [trips.get(name, 0) for _, name in called(node, model.functions)]
        site = call_site(node, model.functions)
        in_turn = site is not None and site.kind == "loop"
        return int(node.op == LOOKUP_OP) + (sum(counts) if in_turn else max(counts, default=0))

    def repeats(body: Body, nodes: list[Node]) -> bool:
        conditions = schedule.conditions(body)
        for node in filter(cost, nodes):
            site = call_site(node, model.functions)
            framed = any(branch < 0 for _, branch in conditions[node.name])
            inside = any(loops.get(name) for _, name in called(node, model.functions))
            if framed or inside or (site and site.kind == "loop"):
                return True
        return False

    for body in model.bottom_up():
        if body.function:
            trips[body.name] = schedule.depths(body, cost)[RETURN]
            loops[body.name] = trips[body.name] > 0 and repeats(body, list(body.nodes.values()))
    found = {}
    for name in served_names(model.meta):
        entry = model.entries[name]
        depth = schedule.depths(model.graph, cost, entry.feeds)
        nodes = [model.graph.nodes[node] for node in entry.reach(model.graph)]
        found[name] = (
            max((depth[r.node] for r in entry.fetches), default=0),
            repeats(model.graph, nodes),
        )
    return found

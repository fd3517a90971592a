"""When, and under which conditions, the nodes of a body run."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from graphedit.graph.ir.index import BACK_EDGES, Body, Node, Ref
from graphedit.graph.ir.op_kinds import ENTERS, SWITCHES

_MERGES = ("Merge", "RefMerge")
_EXITS = ("Exit", "RefExit")
# The TensorFlow 1 loops and branches that a node is in: (predicate, branch) or (loop, -1).
Conditions = frozenset[tuple[object, int]]


def _loop_entry(body: Body, node: Node) -> Node | None:
    """The Enter of the loop variable that an Exit or a Merge belongs to."""
    while node.op not in ENTERS:
        forward = [ref for ref in node.inputs if body.nodes[ref.node].op not in BACK_EDGES]
        if node.op not in (*_EXITS, *SWITCHES, *_MERGES, "Identity") or not forward:
            return None
        node = body.nodes[forward[0].node]
    return node


def _loop_ends(body: Body) -> dict[str, list[str]]:
    """For each Exit, its loop's back edges: it runs after all that any iteration does."""
    back_edges: defaultdict[bytes, list[str]] = defaultdict(list)
    for merge in body.find(*_MERGES):
        ends = [ref.node for ref in merge.inputs if body.nodes[ref.node].op in BACK_EDGES]
        if ends and (entry := _loop_entry(body, merge)):
            back_edges[entry.attr("frame_name").s] += ends
    entries = {node.name: _loop_entry(body, node) for node in body.find(*_EXITS)}
    return {
        name: back_edges[entry.attr("frame_name").s] for name, entry in entries.items() if entry
    }


def depths(
    body: Body, cost: Callable[[Node], int], fed: frozenset[Ref] = frozenset()
) -> dict[str, int]:
    """The costliest chain that ends with each node, counting a loop's body once."""
    after = _loop_ends(body)
    depth: dict[str, int] = {}
    for node in body.in_order(after):
        earlier = [*(ref.node for ref in node.inputs if ref not in fed), *node.controls]
        earlier = [name for name in earlier if body.nodes[name].op not in BACK_EDGES]
        earlier += after.get(node.name, ())
        depth[node.name] = cost(node) + max((depth.get(name, 0) for name in earlier), default=0)
    return depth


def conditions(body: Body) -> defaultdict[str, Conditions]:
    """Nodes with equal conditions run together or not at all."""
    found: defaultdict[str, Conditions] = defaultdict(frozenset)
    if not body.find(*SWITCHES, *ENTERS):
        return found

    def of(ref: Ref) -> Conditions:
        node = body.nodes[ref.node]
        if node.op not in SWITCHES:
            return found[ref.node]
        predicate = node.inputs[1]
        while body.nodes[predicate.node].op == "Identity" and predicate not in body.fed:
            predicate = body.nodes[predicate.node].inputs[0]
        return found[ref.node] | {(predicate, ref.output)}

    def needed_by(node: Node) -> Conditions:
        return frozenset().union(*map(of, node.inputs), *(found[name] for name in node.controls))

    for node in body.in_order():
        if node.op in _MERGES:
            forward = (ref for ref in node.inputs if body.nodes[ref.node].op not in BACK_EDGES)
            found[node.name] = _either(node, map(of, forward))
        elif node.op in _EXITS and (entry := _loop_entry(body, node)):
            found[node.name] = needed_by(entry)
        elif node.op in ENTERS:
            found[node.name] = needed_by(node) | {(node.attr("frame_name").s, -1)}
        else:
            found[node.name] = needed_by(node)
    return found


def _either(merge: Node, options: Iterable[Conditions]) -> Conditions:
    first, *others = options
    shared = first.intersection(*others)
    rests = [option - shared for option in (first, *others)]
    tests = frozenset().union(*rests)
    # The two branches of one predicate cover every case. Anything else is a condition of its own.
    exhaustive = len(tests) == 2 and len({predicate for predicate, _ in tests}) == 1
    return shared if exhaustive or not all(rests) else shared | {(merge.name, 0)}

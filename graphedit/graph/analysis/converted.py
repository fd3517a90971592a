"""Reads back what conversion left in a graph."""

from collections import defaultdict

from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from graphedit.graph.ir.model import Model, all_nodes
from graphedit.graph.ir.op_defs import LOOKUP_OP

# By op, the inputs whose values it passes on unchanged, if perhaps not all of them.
_PASSED_ON = {
    **dict.fromkeys(("Identity", "Reshape", "ExpandDims", "Squeeze", "EnsureShape", "Cast"), (0,)),
    **dict.fromkeys(("Unique", "GatherV2", "GatherNd", "StridedSlice"), (0,)),
    **dict.fromkeys(("Select", "SelectV2"), (1, 2)),
    "SparseFillEmptyRows": (1,),
}


def looked_up_tables(meta: MetaGraphDef) -> dict[str, int]:
    """Each moved table's number of rows. Empty for a model that is not converted."""
    lookups = (node.attr for node in all_nodes(meta) if node.op == LOOKUP_OP)
    pairs = (zip(attr["tables"].list.s, attr["table_rows"].list.i, strict=True) for attr in lookups)
    return {name.decode(): rows for pair in pairs for name, rows in pair}


def base_key_prefixes(meta: MetaGraphDef) -> dict[str, str]:
    """By table, where a delta reads its unchanged rows."""
    lookups = (node.attr for node in all_nodes(meta) if node.op == LOOKUP_OP)
    pairs = (zip(a["tables"].list.s, a["base_key_prefixes"].list.s, strict=True) for a in lookups)
    return {name.decode(): prefix.decode() for pair in pairs for name, prefix in pair if prefix}


def key_prefixes(meta: MetaGraphDef) -> set[str]:
    """Those of the version's own rows."""
    lookups = (node.attr for node in all_nodes(meta) if node.op == LOOKUP_OP)
    return {prefix.decode() for attr in lookups for prefix in attr["key_prefixes"].list.s}


def feeding_vocabularies(model: Model) -> dict[str, str]:
    """For each table whose ids are the values of just one moved vocabulary, that vocabulary."""
    found = defaultdict(set)
    for body in model.bodies():
        for node in body.find(LOOKUP_OP):
            for name, ids in zip(node.attr("tables").list.s, node.inputs, strict=False):
                for ref in (queue := [ids]):
                    source = body.nodes[ref.node]
                    if source.op != LOOKUP_OP:
                        queue += {source.inputs[i] for i in _PASSED_ON.get(source.op, ())} - {
                            *queue
                        }
                    elif b"vocabulary" in source.attr("options").list.s[ref.output]:
                        found[name.decode()].add(source.attr("tables").list.s[ref.output].decode())
    return {table: names.pop() for table, names in found.items() if len(names) == 1}

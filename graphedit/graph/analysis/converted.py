"""Reads back what conversion left in a graph."""

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from graphedit.core.tables import Bytes
from graphedit.graph.ir.kv_node import CHANGED_MARK
from graphedit.graph.ir.model import all_nodes
from graphedit.graph.ir.op_defs import LOOKUP_OP


def looked_up_tables(meta: MetaGraphDef) -> dict[str, int]:
    """Each moved table's number of rows. Empty for a model that is not converted."""
    lookups = (node.attr for node in all_nodes(meta) if node.op == LOOKUP_OP)
    pairs = (zip(attr["tables"].list.s, attr["table_rows"].list.i, strict=True) for attr in lookups)
    return {name.decode(): rows for pair in pairs for name, rows in pair}


def changed_rows(meta: MetaGraphDef) -> dict[str, Bytes]:
    marked = (node.attr for node in all_nodes(meta) if CHANGED_MARK in node.attr)
    return {attr[CHANGED_MARK].s.decode(): tf.make_ndarray(attr["value"].tensor) for attr in marked}


def key_prefixes(meta: MetaGraphDef) -> set[str]:
    """Those of the version's own rows."""
    lookups = (node.attr for node in all_nodes(meta) if node.op == LOOKUP_OP)
    return {prefix.decode() for attr in lookups for prefix in attr["key_prefixes"].list.s}

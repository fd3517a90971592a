"""Removes the mentions of nodes that are gone, which would stop the model from being imported."""

from collections.abc import Container, Iterator, Mapping

from google.protobuf.message import Message
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.python.framework import ops

from graphedit.graph.ir import build
from graphedit.graph.ir.index import Body

_COLOCATION = "loc:@"


def tidy_colocations(body: Body) -> None:
    for node in body.nodes.values():
        groups = [group.decode() for group in node.attr("_class").list.s]
        kept = [group for group in groups if group.removeprefix(_COLOCATION) in body.nodes]
        if kept != groups:
            build.set_attrs(node, _class=kept or None)


def variable_nodes(meta: MetaGraphDef) -> set[str]:
    """The nodes that a collected variable needs to be rebuilt in Python."""
    variables = (
        VariableDef.FromString(entry)
        for key, collection in meta.collection_def.items()
        if ops.get_collection_proto_type(key) is VariableDef
        for entry in collection.bytes_list.value
    )
    return {
        _node(name) for v in variables for name in (v.snapshot_name, v.initializer_name) if name
    }


def tidy_collections(
    meta: MetaGraphDef, removed: Container[str], initial_values: Mapping[str, str]
) -> None:
    """`initial_values` are the new ones of emptied variables, by their initialising node."""
    for key in list(meta.collection_def):
        collection, entry_type = meta.collection_def[key], ops.get_collection_proto_type(key)
        if collection.HasField("node_list"):
            values = collection.node_list.value
            values[:] = [name for name in values if _node(name) not in removed]
        elif collection.HasField("bytes_list") and entry_type:
            values = collection.bytes_list.value
            entries = [entry_type.FromString(value) for value in values]
            for entry in entries:
                if entry_type is VariableDef and _node(entry.initializer_name) in initial_values:
                    entry.initial_value_name = initial_values[_node(entry.initializer_name)]
                    entry.ClearField("save_slice_info_def")
            whole = (e for e in entries if not any(_node(text) in removed for text in _texts(e)))
            values[:] = [entry.SerializeToString(deterministic=True) for entry in whole]
        else:
            continue
        if not values:
            del meta.collection_def[key]


def _node(name: str) -> str:
    return name.partition(":")[0]


def _texts(message: Message) -> Iterator[str]:
    for _, value in message.ListFields():
        if isinstance(value, Mapping):
            items = [*value, *value.values()]
        else:
            items = [value] if isinstance(value, (Message, str, int, float, bytes)) else list(value)
        for item in items:
            if isinstance(item, Message):
                yield from _texts(item)
            elif isinstance(item, str):
                yield item

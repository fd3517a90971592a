"""Takes out the constants and assets that only filled moved vocabularies."""

from collections.abc import Collection, Iterator

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from graphedit.graph.ir import build, signatures
from graphedit.graph.ir.calls import call_site, called
from graphedit.graph.ir.index import Body, Ref
from graphedit.graph.ir.model import Model
from graphedit.graph.ir.op_kinds import ALIASES


def drop_unread(model: Model, meta: MetaGraphDef, roots: Collection[str]) -> set[str]:
    """Empties the constants among `roots`, and returns the files that the model can do without.

    An asset's node stays, since loaders feed it.
    """
    assets, graph = signatures.assets(meta), model.graph
    for name in sorted(graph.nodes.keys() & roots - assets.keys()):
        tensor = (node := graph.nodes[name]).attr("value").tensor
        if tensor.tensor_shape.dim and not _is_read(model, name):
            attrs = build.empty_attrs((0,), tf.as_dtype(tensor.dtype))
            graph.add(build.make(name, "Const", (), node.controls, **attrs))
    for saved in meta.object_graph_def.nodes:  # Up to 2.4, Keras repeated each vocabulary there.
        if saved.user_object.identifier.startswith("_tf_keras"):
            saved.user_object.ClearField("metadata")
    files = {assets[name] for name in roots if name in assets}
    needed = {file for name, file in assets.items() if file in files and _is_read(model, name)}
    return files - needed


def _python_arguments(model: Model, name: str) -> Iterator[tuple[Body, Ref]]:
    """Where tf.saved_model.load passes the top-level node's value to a function."""
    objects, assets = model.meta.object_graph_def, model.meta.asset_file_def
    numbers = {
        number
        for number, saved in enumerate(objects.nodes)
        if saved.constant.operation == name
        or (
            saved.HasField("asset")
            and Ref.parse(assets[saved.asset.asset_file_def_index].tensor_info.name).node == name
        )
    }
    for function in objects.concrete_functions.keys() & model.functions.keys():
        body, bound = model.functions[function], objects.concrete_functions[function].bound_inputs
        pairs = zip(body.args[::-1], bound[::-1], strict=False)
        yield from ((body, Ref(arg)) for arg, number in pairs if number in numbers)


def _is_read(model: Model, name: str) -> bool:
    stack, seen = [(model.graph, Ref(name)), *_python_arguments(model, name)], set()
    while stack:
        body, ref = stack.pop()
        if (body.name, ref) in seen or ref.node not in body.nodes:
            continue
        seen.add((body.name, ref))
        if ref.node in body.pinned:
            return True
        for user in body.users(ref.node):
            site = call_site(user, model.functions)
            for position in (i for i, given in enumerate(user.inputs) if given == ref):
                if site and position >= site.first_arg:
                    callees = (model.functions[f] for _, f in called(user, model.functions))
                    stack += [(c, Ref(c.args[position - site.first_arg])) for c in callees]
                elif user.op in ALIASES:
                    stack.append((body, Ref(user.name)))
                elif user.op == "AssignVariableOp" and not body.function:  # An asset's path.
                    stack.append((body, user.inputs[0]))
                elif user.op != "VarIsInitializedOp":
                    return True
    return False

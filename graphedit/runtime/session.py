"""A SavedModel in a session of its own, which is how TensorFlow Serving runs it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, TensorInfo
from tensorflow.python.saved_model.loader_impl import SavedModelLoader

from graphedit.core.errors import GraphEditError
from graphedit.core.inputs import Arrays, Request


def gist(error: Exception) -> str:
    """TensorFlow's message without its Python stack traces and node lists."""
    text = error.message if isinstance(error, tf.errors.OpError) else str(error)
    if ours := re.search(r"graphedit: (.*)", text):
        return ours[1].strip()
    text = text.partition("Original stack trace")[0]
    lines = [
        line
        for line in text.splitlines()
        if line[:1].strip() and not line.startswith(("Detected at", "Node:", "Graph exec"))
    ]
    return re.sub(r"\{\{.*?\}\}\s*", "", " ".join(lines[:2]))[:400].rstrip(". ")


def output_tensors(outputs: Mapping[str, TensorInfo]) -> dict[str, str]:
    """A sparse or ragged output counts as its component tensors."""
    tensors = {}
    for name, info in sorted(outputs.items()):
        if info.HasField("coo_sparse"):
            for part in ("indices", "values", "dense_shape"):
                tensors[f"{name}/{part}"] = getattr(info.coo_sparse, f"{part}_tensor_name")
        elif info.HasField("composite_tensor"):
            parts = enumerate(info.composite_tensor.components)
            tensors.update(output_tensors({f"{name}/{i}": part for i, part in parts}))
        else:
            tensors[name] = info.name
    return tensors


class Served:
    """A loaded model, in a session and a graph of its own."""

    def __init__(
        self, path: str, tags: Sequence[str], what: str, meta: MetaGraphDef | None = None
    ) -> None:
        """`meta`, if given, takes the place of the folder's meta graph."""
        self.session = tf.compat.v1.Session(graph=tf.Graph())
        try:
            loader = SavedModelLoader(path)
            if meta is not None:
                loader.get_meta_graph_def_from_tags(tags).CopyFrom(meta)
            self.meta = loader.load(self.session, tags)
        except (tf.errors.OpError, ValueError, KeyError, RuntimeError, OSError) as error:
            self.close()
            raise GraphEditError(f"{what} does not load: {gist(error)}") from error

    def __enter__(self) -> Served:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.session.close()

    def run(self, request: Request, fetches: Mapping[str, str] | None = None) -> Arrays:
        signature = self.meta.signature_def[request.signature]
        feeds = {signature.inputs[name].name: value for name, value in request.feeds.items()}
        results = self.session.run(dict(fetches or output_tensors(signature.outputs)), feeds)
        return {
            name: np.asarray(value, object if isinstance(value, bytes) else None)
            for name, value in results.items()
        }


def rows_of(request: Request) -> str:
    first, last = request.places[0] if request.places else "an empty request", request.places[-1:]
    return first if len(request.places) < 2 else f"{first} to {last[0].rpartition(' ')[2]}"

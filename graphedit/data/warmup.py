"""TensorFlow Serving's warm-up requests: a TFRecord file of PredictionLog messages.

They are read by field number, since the package that defines them pins TensorFlow's version.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from tensorflow.core.framework.tensor_pb2 import TensorProto

from graphedit.core.errors import GraphEditError
from graphedit.core.inputs import Arrays, Request, SignatureSpec
from graphedit.core.text import listed
from graphedit.data.records import read_records

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
_CLASSIFY, _REGRESS, _MULTI_INFERENCE, _PREDICT = 2, 3, 4, 6


def _fields(*messages: bytes) -> defaultdict[int, list[bytes]]:
    found = defaultdict(list)
    message = Empty.FromString(b"".join(messages))
    for field in UnknownFieldSet(message):  # type: ignore[attr-defined]
        found[field.field_number].append(field.data)
    return found


def is_warmup(path: str, compressed: bool) -> bool:
    try:
        log = _fields(next(read_records(path, compressed))[1])
    except DecodeError:
        return False
    # A classification log has the field numbers of a SequenceExample.
    return bool(
        log[_PREDICT]
        or log[_REGRESS]
        or log[_MULTI_INFERENCE]
        or (log[_CLASSIFY] and "warmup" in path)
    )


def read_warmup(
    path: str, compressed: bool, specs: Mapping[str, SignatureSpec]
) -> Iterator[Request]:
    for place, record in read_records(path, compressed):
        try:
            yield from _requests(place, _fields(record), specs)
        except (DecodeError, TypeError, ValueError) as error:
            raise GraphEditError(
                f"{place} is not a valid PredictionLog. Write the file again"
            ) from error


def _requests(
    place: str, log: defaultdict[int, list[bytes]], specs: Mapping[str, SignatureSpec]
) -> Iterator[Request]:
    for kind in (k for k in (_PREDICT, _CLASSIFY, _REGRESS, _MULTI_INFERENCE) if log[k]):
        request = _fields(*_fields(*log[kind])[1])
        models = (
            [m for task in request[1] for m in _fields(task)[1]]
            if kind == _MULTI_INFERENCE
            else request[1]
        )
        for model in models or [b""]:
            name = b"".join(_fields(model)[3]).decode() or "serving_default"
            if name not in specs:
                raise GraphEditError(
                    f"{place} asks for signature {name!r}, and the model has {listed(specs)}. "
                    "TensorFlow Serving would refuse to load it: write the requests again"
                )
            feeds = _tensors(request[2]) if kind == _PREDICT else {"inputs": _examples(request[2])}
            if sorted(feeds) != (wanted := [spec.name for spec in specs[name].inputs]):
                raise GraphEditError(
                    f"{place} has inputs {listed(feeds)}, and signature {name!r} takes "
                    f"{listed(wanted)}. Write the requests again"
                )
            sizes = {len(value) if value.ndim else None for value in feeds.values()}
            batch = sizes.pop() if len(sizes) == 1 else None
            places = [place] if batch is None else [f"{place} row {i + 1}" for i in range(batch)]
            yield Request(name, feeds, places, batch)


def _tensors(entries: list[bytes]) -> Arrays:
    pairs = map(_fields, entries)
    return {
        b"".join(p[1]).decode(): tf.make_ndarray(TensorProto.FromString(b"".join(p[2])))
        for p in pairs
    }


def _examples(given: list[bytes]) -> np.ndarray:
    lists = _fields(*given)
    chosen = _fields(*lists[1], *lists[2])
    # Joined messages merge, which puts the shared context into each example.
    return np.array([b"".join(chosen[2]) + example for example in chosen[1]], object)

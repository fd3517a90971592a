"""TFRecord files of tf.Example or tf.SequenceExample."""

import itertools
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c
import tensorflow as tf
from google.protobuf.message import DecodeError

from graphedit.core.checksums import masked
from graphedit.core.errors import GraphEditError
from graphedit.core.options import ROWS_PER_BATCH
from graphedit.data.batch import Batch, from_dicts


def is_tfrecord(start: bytes) -> bool:
    """A record starts with its length and that length's checksum."""
    return start[8:12] == struct.pack("<I", masked(google_crc32c.value(start[:8])))


def read_records(path: str, compressed: bool) -> Iterator[tuple[str, bytes]]:
    number = 0
    try:
        records = tf.compat.v1.io.tf_record_iterator(path, "GZIP" if compressed else "")
        for number, record in enumerate(records, 1):
            yield f"{path} record {number}", record
    except tf.errors.DataLossError as error:
        raise GraphEditError(
            f"{path} record {number + 1} is cut short or damaged. Copy the file again"
        ) from error


def read_examples(path: str, compressed: bool) -> Iterator[Batch]:
    records = read_records(path, compressed)
    names: list[str] = []
    while some := list(itertools.islice(records, ROWS_PER_BATCH)):
        columns = from_dicts([_features(place, record) for place, record in some], names)
        names = list(columns)
        yield Batch(
            columns, [place for place, _ in some], [record for _, record in some], serialised=True
        )


def _features(place: str, record: bytes) -> dict[str, Any]:
    try:
        # On the wire, an Example is a SequenceExample that has only its context.
        example = tf.train.SequenceExample.FromString(record)
    except DecodeError as error:
        raise GraphEditError(
            f"{place} is no tf.Example or tf.SequenceExample. Pass a file of those"
        ) from error
    row: dict[str, Any] = {
        name: _values(feature) for name, feature in example.context.feature.items()
    }
    for name, steps in example.feature_lists.feature_list.items():
        row[name] = [_values(feature) for feature in steps.feature]
    return dict(sorted(row.items()))


def _values(feature: tf.train.Feature) -> list[Any]:
    kind = feature.WhichOneof("kind")
    return list(getattr(feature, kind).value) if kind else []

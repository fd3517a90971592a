"""Builds serialised tf.Examples from columns, with the types that the graph's parser declares."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from graphedit.core.inputs import FeatureSpec
from graphedit.data.batch import Batch, values_of
from graphedit.data.values import BadValueError, bad_cell, converter, is_gap, nested

_LISTS = {"string": "bytes_list", "int64": "int64_list", "float32": "float_list"}


def build_examples(batch: Batch, columns: Mapping[FeatureSpec, str]) -> list[bytes]:
    examples = [tf.train.Example() for _ in range(len(batch))]
    for feature, column in columns.items():
        values = values_of(batch.columns[column])
        convert = converter(feature.dtype, batch, values)
        one_text = feature.dtype == "string" and feature.size == 1
        for example, value, place in zip(examples, values, batch.places, strict=True):
            # A gap leaves the feature out, and the parser supplies its default.
            if not feature.required and is_gap(value) and not (one_text and value is not None):
                continue
            try:
                flat = _flat(nested(value, convert, lists_in_text=not one_text))
                if feature.size not in (None, len(flat)):
                    raise BadValueError(
                        f"has {len(flat)} values, and the model takes {feature.size}"
                    )
            except BadValueError as error:
                raise bad_cell(place, column, value, error) from None
            getattr(example.features.feature[feature.name], _LISTS[feature.dtype]).value.extend(
                flat
            )
    return [example.SerializeToString() for example in examples]


def _flat(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, list) else [value]

"""Builds serialised tf.Examples from columns, with the types that the graph's parser declares."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import tensorflow as tf

from graphedit.core.inputs import FeatureSpec
from graphedit.data.cells import Cells
from graphedit.data.values import BadValueError, is_gap

_LISTS = {"string": "bytes_list", "int64": "int64_list", "float32": "float_list"}


def build_examples(
    count: int, columns: Mapping[FeatureSpec, Cells], records: list[bytes] | None
) -> list[bytes]:
    """Given `records` stay as they are, but for the gaps that --input_default fills."""
    examples = [tf.train.Example() for _ in range(count)]
    for feature, cells in columns.items():
        if records and cells.default is None:
            continue
        rows = cells.each(partial(_values, feature, cells, bool(records)))
        for example, values in zip(examples, rows, strict=True):
            if values is not None:
                stored = example.features.feature[feature.name]
                getattr(stored, _LISTS[feature.dtype]).value.extend(values)
    built = [example.SerializeToString() for example in examples]
    # Joined messages merge.
    return list(map(bytes.__add__, records, built)) if records else built


def _values(feature: FeatureSpec, cells: Cells, only_gaps: bool, value: Any) -> list[Any] | None:
    """None leaves the feature out, and the parser then supplies its default."""
    if cells.is_filled(value):
        default = cells.default
        flat = _flat(default) if isinstance(default, list) else [default] * (feature.size or 1)
    elif only_gaps or (
        not feature.required
        and is_gap(value)
        and not (feature.dtype == "string" and cells.single and isinstance(value, str))
    ):
        return None
    else:
        flat = _flat(cells.converted(value))
    if feature.size not in (None, len(flat)):
        raise BadValueError(f"has {len(flat)} values, and the model takes {feature.size}")
    return flat


def _flat(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, list) else [value]

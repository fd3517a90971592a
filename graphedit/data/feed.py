"""Matches columns to a signature's inputs, and makes the arrays that it is called with."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphedit.core.errors import GraphEditError
from graphedit.core.inputs import InputSpec, Request, SignatureSpec
from graphedit.core.text import listed
from graphedit.data.batch import Batch, values_of
from graphedit.data.examples import build_examples
from graphedit.data.read import Wanted
from graphedit.data.values import (
    BadValueError,
    bad_cell,
    can_convert,
    convert_quickly,
    converter,
    nested,
    numpy_dtype,
)

# All rows at once, or each on its own where their shapes may differ.
Rows = NDArray[Any] | list[NDArray[Any]]


class CannotFeedError(GraphEditError):
    """These rows are not meant for this signature."""


def wanted_columns(specs: Iterable[SignatureSpec], input_map: Mapping[str, str]) -> Wanted:
    """Also checks that `input_map` names only what the model takes."""
    fields = []
    for spec in specs:
        fields += [(given.name, given.dtype) for given in spec.inputs]
        fields += [(feature.name, feature.dtype) for feature in spec.features]
    if unknown := input_map.keys() - dict(fields):
        raise GraphEditError(
            f"--input_map names {listed(sorted(unknown))}, and the model takes "
            f"{listed(dict(fields))}. Write it as INPUT=COLUMN"
        )
    return Wanted(
        {input_map.get(name, name) for name, _ in fields}, all(d == "string" for _, d in fields)
    )


class Feeder:
    """Turns batches of rows into requests for one signature."""

    def __init__(
        self, spec: SignatureSpec, input_map: Mapping[str, str], notify: Callable[[str], None]
    ) -> None:
        self.spec, self._input_map, self._notify = spec, input_map, notify
        self._unbatched = all(given.shape == () for given in spec.inputs)
        sizes = [1 if given.shape == () else (given.shape or [None])[0] for given in spec.inputs]
        self.fixed_size = min(filter(None, sizes), default=None)

    def requests(
        self, batch: Batch, size: Callable[[], int]
    ) -> Iterator[tuple[list[int], Request]]:
        """Each request with the positions of its rows. Rows are grouped by shape, never padded."""
        columns = self._convert(batch)
        ragged = [rows for rows in columns.values() if isinstance(rows, list)]
        groups: defaultdict[object, list[int]] = defaultdict(list)
        if ragged:
            for position in range(len(batch)):
                groups[tuple(rows[position].shape for rows in ragged)].append(position)
        for left in list(groups.values()) or [list(range(len(batch)))]:
            while left:
                count = self.fixed_size or size()
                positions, left = left[:count], left[count:]
                fed = positions + positions[-1:] * (
                    count - len(positions) if self.fixed_size else 0
                )
                feeds = {}
                for given in self.spec.inputs:
                    rows = columns[given.name]
                    array = (
                        np.stack([rows[i] for i in fed]) if isinstance(rows, list) else rows[fed]
                    )
                    feeds[given.name] = array.reshape(()) if given.shape == () else array
                places = [batch.places[position] for position in positions]
                yield (
                    positions,
                    Request(self.spec.name, feeds, places, None if self._unbatched else len(fed)),
                )

    def _column(self, batch: Batch, name: str) -> str | None:
        return batch.find(self._input_map.get(name, name))

    def _convert(self, batch: Batch) -> dict[str, Rows]:
        inputs = self.spec.inputs
        if not inputs or not all(can_convert(given.dtype) for given in inputs):
            kinds = listed({given.dtype for given in inputs})
            raise CannotFeedError(
                f"signature {self.spec.name!r} has inputs that columns cannot feed ({kinds})"
            )
        only = self.spec.single_string
        if only and (records := self._whole_rows(batch, only)) is not None:
            return {
                only.name: np.array(records, object).reshape(-1, *[1] * len((only.shape or ())[1:]))
            }
        found = {given: self._column(batch, given.name) for given in inputs}
        if missing := [given.name for given, column in found.items() if column is None]:
            raise self._missing(batch, missing)
        return {given.name: _rows(batch, column or "", given) for given, column in found.items()}

    def _whole_rows(self, batch: Batch, only: InputSpec) -> list[bytes] | None:
        """What a single string input gets, unless a column of its own name holds it."""
        features, named = self.spec.features, self._column(batch, only.name)
        if not features:
            if batch.serialised:
                return batch.records if self.spec.parses_records and not named else None
            return batch.records
        if named and not any(self._column(batch, f.name) for f in features):
            return None
        found = {feature: self._column(batch, feature.name) for feature in features}
        columns = {feature: column for feature, column in found.items() if column is not None}
        absent = [feature for feature in features if feature not in columns]
        if missing := [feature.name for feature in absent if feature.required or not columns]:
            raise self._missing(batch, missing)
        if absent:
            self._notify(
                f"{batch.origin} has no column for {listed(f.name for f in absent)}: the model's "
                "defaults apply"
            )
        renamed = any(feature.name != column for feature, column in columns.items())
        return batch.records if batch.serialised and not renamed else build_examples(batch, columns)

    def _missing(self, batch: Batch, names: list[str]) -> CannotFeedError:
        return CannotFeedError(
            f"{batch.origin} has no column for {listed(self._input_map.get(n, n) for n in names)}, "
            f"which signature {self.spec.name!r} takes. It has {listed(batch.columns, 50)}. Add a "
            "header that names the inputs, or pass --input_map INPUT=COLUMN"
        )


def _rows(batch: Batch, column: str, given: InputSpec) -> Rows:
    shape = None if given.shape is None else given.shape[1:]
    single = shape is not None and all(size == 1 for size in shape)
    if single or (given.dtype != "string" and all(size in (1, None) for size in shape or ())):
        quick = convert_quickly(batch.columns[column], given.dtype)
        if quick is not None:
            return quick.reshape(-1, *[1] * len(shape or ()))
    values = values_of(batch.columns[column])
    convert, dtype, rows = converter(given.dtype, batch, values), numpy_dtype(given.dtype), []
    for value, place in zip(values, batch.places, strict=True):
        try:
            rows.append(
                _shaped(nested(value, convert, given.dtype != "string" or not single), dtype, shape)
            )
        except BadValueError as error:
            raise bad_cell(place, column, value, error) from None
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else rows


def _shaped(value: Any, dtype: np.dtype[Any], shape: tuple[int | None, ...] | None) -> NDArray[Any]:
    uneven = BadValueError("holds lists of different lengths")
    try:
        row = np.array(value, dtype)
    except ValueError:
        raise uneven from None
    if dtype.hasobject and any(isinstance(item, list) for item in row.flat):
        raise uneven
    if shape is None or (
        row.ndim == len(shape)
        and all(w in (None, n) for w, n in zip(shape, row.shape, strict=True))
    ):
        return row
    # A single value, or a flat list of the right length, can mean only one thing.
    if row.ndim <= 1 and row.size == math.prod(size or 1 for size in shape):
        return row.reshape([size or 1 for size in shape])
    takes = f"shape {list(shape)}" if shape else "a single value"
    raise BadValueError(f"has shape {list(row.shape)}, and the model takes {takes} for each row")

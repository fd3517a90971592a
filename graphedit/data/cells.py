"""One column as one input or feature takes it: in its dtype and shape, with its gaps filled."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from graphedit.core.errors import GraphEditError, UsageError
from graphedit.data.batch import Batch, Column, values_of
from graphedit.data.values import (
    BadValueError,
    convert_quickly,
    converter,
    has_decimal_comma,
    is_gap,
    is_missing,
    missing_cells,
    nested,
    numpy_dtype,
)

T = TypeVar("T")
Shape = tuple[int | None, ...] | None
# All rows at once, or each on its own where their shapes may differ.
Rows = NDArray[Any] | list[NDArray[Any]]


@dataclass(frozen=True)
class Cells:
    """A batch's column, for the input or feature `name`. Without a column, every cell is a gap."""

    batch: Batch
    column: str | None
    name: str
    dtype: str
    given_default: Any = None
    single: bool = False  # One value a row, so text in brackets is no list.

    @property
    def _stored(self) -> Column:
        return pa.nulls(len(self.batch)) if self.column is None else self.batch.columns[self.column]

    @functools.cached_property
    def values(self) -> list[Any]:
        return values_of(self._stored)

    @property
    def _lists_in_text(self) -> bool:
        return self.dtype != "string" or not self.single

    @functools.cached_property
    def default(self) -> Any:
        try:
            given, convert = self.given_default, converter(self.dtype)
            return None if given is None else nested(given, convert, self._lists_in_text)
        except BadValueError as error:
            raise UsageError(
                f"--input_default for {self.name!r}: {given!r:.80} {error}. Give it one of its own"
            ) from None

    @functools.cached_property
    def _convert(self) -> Callable[[Any], Any]:
        kind = str(getattr(self._stored, "type", "float" if self.batch.serialised else ""))
        bits = 11 if "halffloat" in kind else 24 if re.search(r"\bfloat\b", kind) else 53
        commas = self.batch.decimal_comma and has_decimal_comma(self.values)
        convert = converter(self.dtype, commas, bits)
        if self.default is None or isinstance(self.default, list):
            return convert
        return lambda value: self.default if is_missing(value, self.dtype) else convert(value)

    def is_filled(self, value: Any) -> bool:
        no_list = isinstance(self.default, list) and is_gap(value)
        return no_list or (self.default is not None and is_missing(value, self.dtype))

    def converted(self, value: Any, rank: int | None = None) -> Any:
        """A value or nested lists, for a row of this rank."""
        if self.is_filled(value):
            return self.default
        found = nested(value, self._convert, self._lists_in_text)
        # Each step of a SequenceExample is a list, even if it has a single value.
        if self.batch.serialised and rank == 1 and depth(found) == 2 and {*map(len, found)} == {1}:
            return [step[0] for step in found]
        return found

    def each(self, make: Callable[[Any], T]) -> list[T]:
        """`make` gets each cell as it was read, and may raise BadValueError."""
        made = []
        for value, place in zip(self.values, self.batch.places, strict=True):
            try:
                made.append(make(value))
            except BadValueError as why:
                shown = "an empty value" if is_gap(value) else f"{value!r:.80}"
                advice = "Correct or remove that row"
                if self.is_filled(value):
                    shown, advice = f"the default {self.given_default!r:.80}", "Give another"
                elif self.name and is_missing(value, self.dtype):
                    advice = f"To fill such gaps, pass --input_default {self.name}=VALUE"
                raise GraphEditError(
                    f"{place}, column {self.column or self.name!r}: {shown} {why}. {advice}"
                ) from None
        return made

    def shaped(self, value: Any, shape: Shape) -> NDArray[Any]:
        converted, dtype = self.converted(value, len(shape or ())), numpy_dtype(self.dtype)
        if self.is_filled(value) and not isinstance(converted, list):
            converted = [converted] * math.prod(n or 1 for n in shape) if shape else converted
        return shaped(converted, dtype, shape)

    def rows(self, shape: Shape) -> Rows:
        """Each cell in this shape."""
        plain = self.single or (self.dtype != "string" and all(n in (1, None) for n in shape or ()))
        if plain and (quick := self._quickly()) is not None:
            return quick.reshape(-1, *[1] * len(shape or ()))
        rows = self.each(lambda value: self.shaped(value, shape))
        return np.stack(rows) if len({row.shape for row in rows}) == 1 else rows

    def _quickly(self) -> NDArray[Any] | None:
        column = self._stored
        if self.default is None:
            return convert_quickly(column, self.dtype)
        if isinstance(self.default, list) or isinstance(column, list):
            return None
        present = pc.invert(missing_cells(column, self.dtype))
        filled = np.empty(len(column), numpy_dtype(self.dtype))
        filled.fill(self.default)
        if len(left := column.filter(present)):
            if (values := convert_quickly(left, self.dtype)) is None:
                return None
            filled[present.to_numpy(zero_copy_only=False)] = values
        return filled


def depth(value: Any) -> int:
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0


def shaped(value: Any, dtype: np.dtype[Any], shape: Shape) -> NDArray[Any]:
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
    if row.ndim == 1 and shape.count(None) == 1 and (not row.size or set(shape) == {1, None}):
        return row.reshape([size or row.size for size in shape])
    takes = f"shape {list(shape)}" if shape else "a single value"
    raise BadValueError(f"has shape {list(row.shape)}, and the model takes {takes} for each row")

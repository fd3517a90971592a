"""Tells from the first cells how rows are meant: as a batch, or as a request each."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphedit.core.inputs import DENSE, InputSpec
from graphedit.data.cells import Cells, depth
from graphedit.data.values import BadValueError

_ROWS_LOOKED_AT = 256


def is_list(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.lstrip().startswith("[")
    return isinstance(cell, (list, tuple, np.ndarray))


def differ_at_first(inputs: Iterable[InputSpec]) -> bool:
    """Whether the declared shapes rule out a common batch dimension."""
    return len({given.shape[:1] for given in inputs if given.shape is not None}) > 1


def _first(cells: Cells) -> Cells:
    return dataclasses.replace(cells, batch=cells.batch.slice(0, _ROWS_LOOKED_AT))


def _lists(cells: Cells) -> list[Any]:
    """Empty unless most cells are lists: a stray one is a bad cell."""
    values = _first(cells).values
    found = list(filter(is_list, values))
    return found if 2 * len(found) > len(values) else []


def fills_first_dimension(cells: Cells, given: InputSpec) -> bool:
    """Whether the cells are nested as deeply as the whole input."""
    with contextlib.suppress(BadValueError):
        as_lists = dataclasses.replace(cells, single=False)
        deepest = max((depth(as_lists.converted(cell)) for cell in _lists(cells)), default=None)
        return not cells.batch.serialised and deepest == len(given.shape or (None, None))
    return False


def _fit(cells: Cells, shape: tuple[int | None, ...]) -> bool:
    with contextlib.suppress(BadValueError):
        return all(cells.shaped(cell, shape) is not None for cell in _lists(cells))
    return False


def holds_requests(columns: Mapping[InputSpec, Cells]) -> bool:
    """Whether some column's lists fill an input's first dimension, as a user's candidates do."""
    for given, cells in columns.items():
        if given.kind != DENSE:
            if fills_first_dimension(cells, given):
                return True
        elif (
            given.shape
            and _lists(cells)
            and _fit(dataclasses.replace(cells, single=False), given.shape)
        ):
            declared = differ_at_first(columns) and fills_first_dimension(cells, given)
            if declared or not _fit(cells, given.shape[1:]):
                return True
    return False


def doubtful_text(cells: Cells) -> str | None:
    """A string input takes any text, also what was never meant as such."""
    if cells.dtype != "string" or not cells.single:
        return None
    where = f"column {cells.column!r} is fed as text, although it"
    texts = [getattr(value, "text", value) for value in _first(cells).values if value]
    for form, doubt in (
        (r"\[['\"].*\]", "looks like lists. For one request a row, pass JSON or Parquet"),
        (r"[0-9]+\.0|[0-9.]+E\+[0-9]+", "looks like ids that were saved as floats"),
    ):
        if texts and all(isinstance(text, str) and re.fullmatch(form, text) for text in texts):
            return f"{where} {doubt}"
    return None

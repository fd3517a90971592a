"""Ragged and sparse inputs: recognising them in a signature, and making their tensors of lists."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphedit.core.inputs import DENSE, RAGGED, SPARSE, Arrays, InputSpec
from graphedit.data.cells import shaped
from graphedit.data.values import BadValueError, numpy_dtype

# One row: its values, and then each level's lengths (ragged) or the values' positions (sparse).
Pieces = list[NDArray[Any]]


def regrouped(
    inputs: Sequence[InputSpec], has_column: Callable[[str], bool], has_lists: Callable[[str], bool]
) -> list[InputSpec]:
    """TensorFlow 2 exports such an input x as plain tensors x, x_1 and so on, and keeps no more.

    So a column of lists takes with it the tensors that follow its own and have no column.
    """
    by_name = {given.name: given for given in inputs if given.kind == DENSE}
    found = {given.name: given for given in inputs}
    for first in by_name.values():
        numbered = re.fullmatch(r"(.*)_([0-9]+)", first.name)
        stem, number = (
            (numbered[1], int(numbered[2]))
            if numbered and numbered[1] in by_name
            else (first.name, 0)
        )
        parts = [first]
        while (part := by_name.get(f"{stem}_{number + len(parts)}")) and not has_column(part.name):
            parts.append(part)
        if len(parts) > 1 and has_lists(first.name) and (whole := _composite(parts)):
            found = {name: given for name, given in found.items() if name not in whole.parts}
            found[first.name] = whole
    return list(found.values())


def _composite(parts: list[InputSpec]) -> InputSpec | None:
    (first, *others), names = parts, tuple(part.name for part in parts)
    if not first.shape or any(len(part.shape or ()) != 1 for part in others):
        return None
    rank = len(parts) == 3 and len(first.shape) == 2 and first.shape[1]
    if rank and first.dtype == parts[2].dtype == "int64" and parts[2].shape == (rank,):
        return InputSpec(first.name, parts[1].dtype, (None,) * rank, SPARSE, names)
    if {part.dtype for part in others} not in ({"int32"}, {"int64"}):
        return None
    splits = (others[0].shape or (None,))[0]
    shape = (splits and splits - 1, *[None] * len(others), *first.shape[1:])
    return InputSpec(first.name, first.dtype, shape, RAGGED, names, others[0].dtype)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def row_pieces(given: InputSpec, row: Any) -> Pieces:
    dtype, shape = numpy_dtype(given.dtype), given.shape or (None, None)
    if given.kind == SPARSE:
        entries = list(_entries(row, shape[1:]))
        positions = np.array([at for at, _ in entries], np.int64)
        values = shaped([value for _, value in entries], dtype, (None,))
        return [values, positions.reshape(len(entries), len(shape) - 1)]
    level, lengths = [row], []
    for _ in given.parts[1:]:
        lengths.append(np.array([len(_as_list(item)) for item in level], np.int64))
        level = [value for item in level for value in _as_list(item)]
    inner = shape[len(given.parts) :]
    return [shaped(level, dtype, (None, *inner)), *lengths]


def _entries(value: Any, sizes: Sequence[int | None]) -> Iterator[tuple[tuple[int, ...], Any]]:
    if not sizes:
        yield (), value
        return
    if len(items := _as_list(value)) > (sizes[0] or len(items)):
        raise BadValueError(f"has {len(items)} values, and the model takes up to {sizes[0]}")
    for number, item in enumerate(items):
        yield from (((number, *at), leaf) for at, leaf in _entries(item, sizes[1:]))


def tensors(given: InputSpec, rows: Sequence[Pieces]) -> Arrays:
    none = [piece[:0] for piece in row_pieces(given, [])]
    values, *others = (np.concatenate(column) for column in zip(none, *rows, strict=True))
    if given.kind == RAGGED:
        splits = (np.append(0, lengths.cumsum()).astype(given.splits_dtype) for lengths in others)
        return dict(zip(given.parts, [values, *splits], strict=True))
    numbers = np.repeat(np.arange(len(rows)), np.array([len(row[0]) for row in rows], np.int64))
    reached = others[0].max(axis=0, initial=0) + 1
    declared = (given.shape or (None, None))[1:]
    shape = [len(rows), *(size or most for size, most in zip(declared, reached, strict=True))]
    made = np.column_stack([numbers, others[0]]), values, np.array(shape, np.int64)
    return dict(zip(given.parts, made, strict=True))

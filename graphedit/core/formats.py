"""The formats in which rows are stored. ops/lookup/formats.cc turns them back into float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `--help` lists the formats, and should not wait for numpy.
    import numpy as np
    from numpy.typing import NDArray

    Floats = NDArray[np.float32]
    Encoded = tuple[NDArray[np.uint8], NDArray[np.bool_]]  # The rows, and what does not fit.

RAW = "raw"  # The table's own bytes.


@dataclass(frozen=True)
class SmallerFormat:
    """A way to store float32 rows in fewer bytes, rounding to nearest."""

    bytes_per_value: int
    bytes_per_row: int
    encode: Callable[[Floats], Encoded]
    decode: Callable[[NDArray[np.uint8]], Floats]
    tolerance: float  # For outputs: about ten times its own rounding, as errors add up in a model.


def _to_halves(dtype: str, values: Floats) -> Encoded:
    import ml_dtypes  # noqa: F401  It teaches numpy bfloat16.
    import numpy as np

    halves = values.astype(dtype)
    return halves.view(np.uint8), np.isfinite(values) & ~np.isfinite(halves)


def _from_halves(dtype: str, rows: NDArray[np.uint8]) -> Floats:
    import ml_dtypes  # noqa: F401

    return rows.view(dtype).astype("float32")


def _from_int8(rows: NDArray[np.uint8]) -> Floats:
    values: Floats = rows[:, :-4].view("int8") * rows[:, -4:].copy().view("float32")
    return values


def _halves(dtype: str, tolerance: float) -> SmallerFormat:
    encode, decode = functools.partial(_to_halves, dtype), functools.partial(_from_halves, dtype)
    return SmallerFormat(2, 0, encode, decode, tolerance)


def _to_int8(values: Floats) -> Encoded:
    import numpy as np

    scales = np.abs(values).max(axis=1, keepdims=True) / np.float32(127)
    codes = np.clip(np.rint(np.where(scales > 0, values / scales, 0)), -127, 127)
    unfit = ~np.isfinite(values) | (np.isfinite(scales) & ~np.isfinite(codes * scales))
    return np.hstack([codes.astype(np.int8).view(np.uint8), scales.view(np.uint8)]), unfit


SMALLER_FORMATS = {
    "float16": _halves("float16", 0.005),
    "bfloat16": _halves("bfloat16", 0.04),
    "int8": SmallerFormat(1, 4, _to_int8, _from_int8, 0.04),
}

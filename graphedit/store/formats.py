"""Turns float32 rows into the smaller stored formats. ops/lookup/formats.cc turns them back."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from graphedit.errors import GraphEditError
from graphedit.tables import Chunk, Table


def encode(table: Table, chunk: Chunk) -> Chunk:
    """Rounds to nearest. Refuses a value that would become infinite, or that has no code at all."""
    if table.stored_format == "raw":
        return chunk
    values = chunk.rows.view(np.float32)
    with np.errstate(all="ignore"):
        if table.stored_format == "int8":
            scales = np.abs(values).max(axis=1, keepdims=True) / np.float32(127)
            codes = np.clip(np.rint(np.where(scales > 0, values / scales, 0)), -127, 127)
            unfit = ~np.isfinite(values) | (np.isfinite(scales) & ~np.isfinite(codes * scales))
            rows = np.hstack([codes.astype(np.int8).view(np.uint8), scales.view(np.uint8)])
        else:
            halves = values.astype(
                np.float16 if table.stored_format == "float16" else ml_dtypes.bfloat16
            )
            unfit = np.isfinite(values) & ~np.isfinite(halves)
            rows = halves.view(np.uint8)
    if unfit.any():
        row, column = np.argwhere(unfit)[0]
        raise GraphEditError(
            f"row {chunk.ids[row]} of table {table.name!r} holds {values[row, column]:g}, which "
            f"{table.stored_format} cannot hold. Choose another --store_as, or none"
        )
    return chunk._replace(rows=rows)

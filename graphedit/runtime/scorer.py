"""Runs a signature, or just its lookups, over rows and gives a column for each result."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray

from graphedit.core.errors import GraphEditError
from graphedit.core.inputs import Arrays, Request
from graphedit.core.options import ROWS_PER_BATCH, PredictOptions
from graphedit.core.text import listed
from graphedit.runtime.session import Served, gist, rows_of

_FIRST_SIZE, _TIMED_RUNS = 64, 3


class BatchSizer:
    """Tries sizes on the real rows, growing while that gains a tenth in throughput."""

    def __init__(self, fixed: int | None) -> None:
        self.size = fixed or _FIRST_SIZE
        self._settled = fixed is not None
        self._rates: list[float] = []
        self._best = 0.0

    def record(self, rows: int, seconds: float) -> None:
        if self._settled or rows < self.size:
            return
        self._rates.append(rows / seconds)
        if len(self._rates) < _TIMED_RUNS:
            return
        rate, self._rates = max(self._rates), []
        if rate < 1.1 * self._best:
            self.size, self._settled = self.size // 4, True
        elif self.size >= ROWS_PER_BATCH:
            self._settled = True
        else:
            self.size, self._best = self.size * 4, rate


class Scorer:
    """Runs requests, and gathers each result that has an entry for every row into a column."""

    def __init__(
        self,
        model: Served,
        tensors: dict[str, str],
        options: PredictOptions,
        fixed_size: int | None,
        notify: Callable[[str], None],
    ) -> None:
        self._model, self.tensors, self._fixed_size, self._notify = (
            model,
            tensors,
            fixed_size,
            notify,
        )
        given = options.batch_size
        self.sizer = BatchSizer(fixed_size or (given if isinstance(given, int) else None))
        self._binary: set[str] = set()  # String columns whose first rows are no text.
        self._kind = "lookup" if options.embed_only else "output"
        self._plain: dict[str, bool] | None = None  # For each column: one value a row, or a list.

    def close(self) -> None:
        self._model.close()

    def score(self, requests: Iterable[tuple[list[int], Request]]) -> dict[str, pa.Array]:
        """Each request comes with the positions that its rows take in the columns."""
        pieces, order = defaultdict(list), []
        for positions, request in requests:
            plain = self._plain or self._choose_columns(request)
            start = time.perf_counter()
            results = self._run(request)
            self.sizer.record(len(positions), time.perf_counter() - start)
            for name, result in results.items():
                if request.batch is not None and result.shape[:1] != (request.batch,):
                    raise GraphEditError(
                        f"{name!r} has shape {list(result.shape)} for the {request.batch} rows of "
                        f"{rows_of(request)}, so it is no column. Choose a --signature with a "
                        "result for each row"
                    )
                rows = result[np.newaxis] if request.batch is None else result[: len(positions)]
                rows = rows.ravel() if plain[name] and rows.size == len(rows) else rows
                pieces[name].append(_to_arrow(rows, name in self._binary))
            order += positions
        return {
            name: pa.concat_arrays(arrays).take(np.argsort(order))
            for name, arrays in pieces.items()
        }

    def _run(self, request: Request) -> Arrays:
        try:
            return self._model.run(request, self.tensors) if self.tensors else {}
        except (tf.errors.OpError, ValueError) as error:
            raise GraphEditError(f"the model fails on {rows_of(request)}: {gist(error)}") from error

    def _choose_columns(self, request: Request) -> dict[str, bool]:
        """Keeps the results that have an entry for each row, also when the rows are doubled."""
        probes = [request]
        if not self._fixed_size and request.batch:
            doubled = {
                name: np.concatenate([value, value]) for name, value in request.feeds.items()
            }
            probes.append(Request(request.signature, doubled, request.places, 2 * request.batch))
        results = [(probe.batch, self._run(probe)) for probe in probes]
        per_row = [
            n for n in self.tensors if all(b is None or r[n].shape[:1] == (b,) for b, r in results)
        ]
        if not per_row:
            raise GraphEditError(
                f"no {self._kind} of signature {request.signature!r} gives a result for each row. "
                "Choose another --signature"
            )
        if others := [name for name in self.tensors if name not in per_row]:
            self._notify(f"left out, for giving no result for each row: {listed(others)}")
        self.tensors = {name: self.tensors[name] for name in per_row}
        plain = {}
        for name, tensor in self.tensors.items():
            # The declared shape decides: a list that happens to have one value is still a list.
            declared = self._model.session.graph.get_tensor_by_name(tensor).shape
            shape = results[0][1][name].shape if declared.rank is None else tuple(declared)
            plain[name] = all(size == 1 for size in shape[request.batch is not None :])
            values = results[0][1][name]
            if values.dtype.hasobject and any(
                v != v.decode(errors="ignore").encode() for v in values.flat
            ):
                self._binary.add(name)
        self._plain = plain
        return plain


def _to_arrow(rows: NDArray[Any], binary: bool) -> pa.Array:
    if binary:
        array = pa.array(rows.ravel(), pa.binary())
    elif rows.dtype == object:
        array = pa.array(
            [value.decode(errors="backslashreplace") for value in rows.flat], pa.string()
        )
    else:
        narrow = "float" in rows.dtype.name and rows.dtype.itemsize < 4
        array = pa.array(rows.astype(np.float32).ravel() if narrow else rows.ravel())
    for axis in range(rows.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(rows.shape[:axis]) + 1, dtype=np.int32) * rows.shape[axis]
        array = pa.ListArray.from_arrays(offsets, array)
    return array

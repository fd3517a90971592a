"""Finds the batch size at which a model scores the most rows a second."""

from __future__ import annotations

import threading

from graphedit.core.options import ROWS_PER_BATCH

_UNTUNED = 256
# All but the last add up to one batch of rows, so none is cut short by the batch's end.
_ROUND = (64, 64, 128, 256, 512, 1024, 2048, ROWS_PER_BATCH)
_ROUNDS = 3
_LONGEST_SECONDS = 1.0  # A call this long has no overhead left to save, and may need much memory.


class BatchSizer:
    """Tries every size on the real rows, by turns: caches warm up, and would favour the last."""

    def __init__(self, fixed: int | None) -> None:
        self._settled = fixed or _UNTUNED
        self._trials = [] if fixed else list(_ROUND) * _ROUNDS
        self._rates: dict[int, float] = {}
        self._lock = threading.Lock()
        self.is_tuning = False  # Set for each batch of rows. A short one is not worth it.

    @property
    def size(self) -> int:
        return next(iter(self._trials), self._settled) if self.is_tuning else self._settled

    def record(self, rows: int, seconds: float) -> None:
        with self._lock:  # Dask's threads share a model.
            if not (self.is_tuning and self._trials) or rows < self._trials[0]:
                return
            size = self._trials.pop(0)
            self._rates[size] = max(self._rates.get(size, 0), rows / seconds)
            if seconds > _LONGEST_SECONDS and size > _ROUND[0]:
                self._trials = [trial for trial in self._trials if trial <= size]
            self._settled = max(self._rates, key=self._rates.__getitem__)

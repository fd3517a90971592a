"""What a difference costs: relative errors, the ranking of scores, and metrics against labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphedit.core.inputs import Request
from graphedit.core.reports import OutputReport

Floats = NDArray[np.float64]
_LEAST_PROBABILITY = 1e-7  # As Keras clips it.


def measure(report: OutputReport, results: Sequence[tuple[Request, Floats, Floats]]) -> None:
    """Fills in one float output's figures, from what the original and the converted model gave."""
    _, *sides = zip(*results, strict=True)
    want, got = (np.concatenate(side, axis=None) for side in sides)
    if (sound := np.isfinite(want) & np.isfinite(got) & (want != 0)).any():
        errors = np.abs(got[sound] - want[sound]) / np.abs(want[sound])
        report.median_relative_error = float(np.median(errors))
        report.worst_relative_error = float(errors.max())
    rows = [
        (label, before.ravel(), after.ravel())
        for request, *both in results
        if request.batch is None or both[0].shape[:1] == (len(request.places),)
        for label, before, after in zip(
            request.labels or [None] * len(request.places),
            *(values[np.newaxis] if request.batch is None else values for values in both),
            strict=False,
        )
    ]
    if not rows or not (np.isfinite(want).all() and np.isfinite(got).all()):
        return
    # Single scores are ranked across the rows, and a row's own scores among themselves.
    lists = [(want, got)] if all(row[1].size == 1 for row in rows) else [row[1:] for row in rows]
    if agreements := [found for pair in lists if (found := spearman(*pair)) is not None]:
        report.rank_agreement = float(np.mean(agreements))
    if all(row[0] is not None for row in rows):
        _against_labels(report, rows)


def _against_labels(report: OutputReport, rows: list[tuple[Any, Floats, Floats]]) -> None:
    labelled = []
    for label, before, after in rows:
        if np.size(label) == 1 and before.size == 2 and np.isclose(before.sum(), 1):
            before, after = before[1:], after[1:]  # A softmax over two classes.
        if np.size(label) != before.size:
            return
        labelled.append((np.ravel(label), before, after))
    labels, want, got = (np.concatenate(column) for column in zip(*labelled, strict=True))
    report.auc_before, report.auc_after = auc(labels, want), auc(labels, got)
    if len(want) and want.min() >= 0 and want.max() <= 1:
        report.log_loss_before, report.log_loss_after = (log_loss(labels, s) for s in (want, got))


def _ranks(values: Floats) -> Floats:
    """From 1. Equal values share the mean of theirs."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[inverse])


def spearman(before: Floats, after: Floats) -> float | None:
    """None if there was no order to keep."""
    if len(before) < 2 or not np.ptp(before):
        return None
    return float(np.corrcoef(_ranks(before), _ranks(after))[0, 1]) if np.ptp(after) else 0.0


def auc(labels: Floats, scores: Floats) -> float | None:
    positives, negatives = int(labels.sum()), int((1 - labels).sum())
    wins = float(_ranks(scores) @ labels) - positives * (positives + 1) / 2
    return wins / (positives * negatives) if positives and negatives else None


def log_loss(labels: Floats, scores: Floats) -> float:
    right = np.where(labels == 1, scores, 1 - scores)
    return float(-np.log(np.clip(right, _LEAST_PROBABILITY, 1)).mean())

"""Chooses the rows to verify on: the first ones, or a sample from every group."""

import heapq
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graphedit.core.errors import GraphEditError
from graphedit.core.text import listed
from graphedit.data.batch import Batch, joined, values_of

WEIGHTINGS: dict[str, Callable[[int], float]] = {
    "uniform": lambda _: 1,
    "count": float,
    "sqrt": math.sqrt,
    "log": math.log1p,
}
_MOST_GROUPS = 1000


def first_rows(batches: Iterable[Batch], count: int) -> list[Batch]:
    chosen = []
    for batch in batches:
        chosen.append(batch.slice(0, count))
        if (count := count - len(batch)) <= 0:
            break
    return chosen


def stratified(
    batches: Iterable[Batch], count: int, by: Sequence[str], weighting: str, seed: int
) -> dict[str, list[Batch]]:
    """One pass. Each row draws a lot, and each group keeps the rows with the highest."""
    draw = random.Random(seed).random
    kept: defaultdict[str, list[tuple[float, int, Batch]]] = defaultdict(list)
    sizes, seen = Counter[str](), 0
    for batch in batches:
        labels = _labels(batch, by)
        sizes.update(labels)
        if len(sizes) > _MOST_GROUPS:
            raise GraphEditError(
                f"--stratify_by {','.join(by)} makes more than {_MOST_GROUPS:,} groups. Choose "
                "columns with fewer distinct values"
            )
        for position, label in enumerate(labels):
            heap, lot = kept[label], draw()
            if len(heap) < count or lot > heap[0][0]:
                # A copy: a slice of an Arrow array would keep its whole batch in memory.
                entry = lot, seen + position, joined([batch.slice(position, position + 1)])[0]
                (heapq.heappush if len(heap) < count else heapq.heapreplace)(heap, entry)
        seen += len(batch)
    chosen = {
        label: heapq.nlargest(n, kept[label])
        for label, n in allocate(sizes, count, weighting).items()
    }
    return {
        label: joined([row for _, _, row in sorted(entries, key=lambda entry: entry[1])])
        for label, entries in sorted(chosen.items())
    }


def allocate(sizes: Mapping[str, int], count: int, weighting: str) -> dict[str, int]:
    """Shares out `count` rows by weight. Every group gets one, even if that makes more."""
    shares = dict.fromkeys(sizes, 1)
    weight = WEIGHTINGS[weighting]
    # Each further row goes to the group that is furthest below its due (Sainte-Laguë).
    queue = [(-weight(size) / 3, label) for label, size in sizes.items() if size > 1]
    heapq.heapify(queue)
    for _ in range(min(count, sum(sizes.values())) - len(sizes)):
        _, label = heapq.heappop(queue)
        shares[label] += 1
        if shares[label] < sizes[label]:
            heapq.heappush(queue, (-weight(sizes[label]) / (2 * shares[label] + 1), label))
    return shares


def _labels(batch: Batch, by: Sequence[str]) -> list[str]:
    columns = []
    for name in by:
        if (column := batch.find(name)) is None:
            raise GraphEditError(
                f"{batch.origin} has no column {name!r} to stratify by. Choose from "
                f"{listed(batch.columns, 50)}"
            )
        columns.append([f"{name}={_label(value)}" for value in values_of(batch.columns[column])])
    return [", ".join(parts) for parts in zip(*columns, strict=True)]


def _label(value: Any) -> str:
    if isinstance(value, list):
        return "|".join(map(_label, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)

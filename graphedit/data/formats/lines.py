"""Text with a label, \\x02 and the features on each line."""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Iterable, Iterator

from graphedit.core.errors import GraphEditError
from graphedit.core.options import ROWS_PER_BATCH
from graphedit.data.batch import Batch

SEPARATOR = b"\x02"


def read_labelled_lines(lines: Iterable[bytes], path: str) -> Iterator[Batch]:
    """The features stay bytes: the model does the splitting and decoding."""
    filled = ((f"{path} line {n}", line) for n, line in enumerate(lines, 1) if line.strip())
    while some := list(itertools.islice(filled, ROWS_PER_BATCH)):
        labels, records = [], []
        for place, line in some:
            label, found, features = (
                line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").partition(SEPARATOR)
            )
            if not found:
                raise GraphEditError(
                    f"{place} has no \\x02. Each line needs a label, \\x02, then the features"
                )
            labels.append(label)
            records.append(features)
        yield Batch({"label": labels, "features": records}, [place for place, _ in some], records)

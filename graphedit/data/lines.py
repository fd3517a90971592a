"""The formats with one row a line: JSON Lines, and a label and features joined by \\x02."""

from __future__ import annotations

import codecs
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, AnyStr

from graphedit.core.errors import GraphEditError
from graphedit.core.options import ROWS_PER_BATCH
from graphedit.data.batch import Batch, from_dicts, normal

SEPARATOR = b"\x02"


class JsonNumber(float):
    """Keeps its spelling, so that a string input gets 1.10 and an id loses no digit."""

    text: str

    @classmethod
    def parse(cls, text: str) -> JsonNumber:
        number = cls(text)
        number.text = text
        return number


def _numbered(lines: Iterable[AnyStr], path: str) -> Iterator[list[tuple[str, AnyStr]]]:
    filled = (
        (f"{path} line {number}", line) for number, line in enumerate(lines, 1) if line.strip()
    )
    while some := list(itertools.islice(filled, ROWS_PER_BATCH)):
        yield some


def read_json_lines(lines: Iterable[str], path: str) -> Iterator[Batch]:
    decoder = json.JSONDecoder(parse_float=JsonNumber.parse)
    known: dict[str, str] = {}  # Each column's first spelling, by its normal form.
    names: dict[str, str] = {}  # The column of each spelling.

    def parse(place: str, line: str) -> dict[str, Any]:
        try:
            row = decoder.decode(line)
        except (ValueError, RecursionError) as error:
            why = (
                f"{error.msg} at character {error.colno}"
                if isinstance(error, json.JSONDecodeError)
                else error
            )
            raise GraphEditError(
                f"{place} is not valid JSON: {why}. Write one whole object on each line"
            ) from error
        if not isinstance(row, dict):
            raise GraphEditError(
                f"{place} is not a JSON object. Write one object on each line, with no list around "
                "them"
            )
        for name in (name for name in row if name not in names):
            first = known.setdefault(normal(name), name)
            names[name] = name if first in row else first
        return {names[name]: value for name, value in row.items()}

    for some in _numbered(lines, path):
        rows = [parse(place, line) for place, line in some]
        yield Batch(from_dicts(rows, names.values()), [place for place, _ in some])


def read_labelled_lines(lines: Iterable[bytes], path: str) -> Iterator[Batch]:
    """The features stay bytes: the model does the splitting and decoding."""
    for some in _numbered(lines, path):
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

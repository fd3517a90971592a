"""CSV and TSV. Every cell stays text, for the model's dtypes to decide."""

import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from graphedit.core.errors import GraphEditError
from graphedit.core.options import ROWS_PER_BATCH
from graphedit.data.batch import Batch, normal, repeated, unique_names

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 50
_LONGEST_CELL = 1 << 26


class _Header(NamedTuple):
    """A line that might be the header, under one delimiter."""

    matches: int
    width: int
    line: int
    delimiter: str


def _find_header(lines: list[str], wanted: Collection[str]) -> _Header:
    """The line and delimiter that first name most of the model's inputs. Above is a title."""
    names = {normal(name) for name in wanted}
    options = []
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            matches = len(names.intersection(map(normal, cells)))
            options.append(_Header(matches, sum(map(bool, cells)), number, delimiter))
    return max(options, key=lambda h: (h.matches, -h.line if h.matches else 0, h.width))


def read_delimited(
    lines: Iterable[str], path: str, wanted: Collection[str], all_text: bool
) -> Iterator[Batch]:
    """A row of empty cells is a spreadsheet's blank row, unless `all_text` makes it a valid one."""
    lines = iter(lines)
    if not (start := list(itertools.islice(lines, _LINES_BEFORE_HEADER))):
        return
    line = 1
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    try:
        found = _find_header(start, wanted)
        reader = csv.reader(
            itertools.chain(start[found.line :], lines),
            delimiter=found.delimiter,
            skipinitialspace=f"{found.delimiter} " in start[found.line],
            strict=True,
        )
        header = next(reader)
        names = [name.strip() for name in header]
        while len(names) > 1 and not names[-1]:
            names.pop()
        rows: list[list[str]] = []
        places: list[str] = []

        def batch() -> Batch:
            cells = (pa.array(column, pa.string()) for column in zip(*rows, strict=True))
            columns = dict(zip(unique_names(names), cells, strict=True))
            return Batch(
                columns, places, duplicated=repeated(names), decimal_comma=found.delimiter == ";"
            )

        line = found.line + reader.line_num + 1
        for row in reader:
            place, line = f"{path} line {line}", found.line + reader.line_num + 1
            if found.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
                raise GraphEditError(
                    f"{place} opens a quote that runs over tabs and lines, which would join rows. "
                    "Put quotes around that value and double its own"
                )
            if _is_filler(row, header, all_text):
                continue
            if len(row) != len(names) and (len(row) < len(names) or any(row[len(names) :])):
                raise GraphEditError(
                    f"{place} has {len(row)} fields, and the header has {len(names)}. Put quotes "
                    f"around a value that holds {found.delimiter!r}, or remove a line that is no "
                    "row"
                )
            rows.append(row[: len(names)])
            places.append(place)
            if len(rows) == ROWS_PER_BATCH:
                yield batch()
                rows, places = [], []
        if rows:
            yield batch()
    except csv.Error as error:
        raise GraphEditError(
            f"{path} line {line} is not valid CSV: {error}. Check its quotes"
        ) from error


def _is_filler(row: list[str], header: list[str], all_text: bool) -> bool:
    """A blank line, or the header again where files were joined."""
    if len(row) < 2:
        return not row or row[0].isspace()
    return row == header or not (all_text or any(row))

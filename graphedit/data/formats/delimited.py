"""CSV and TSV. Every cell stays text, for the model's dtypes to decide."""

import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Literal, NamedTuple

import pyarrow as pa

from graphedit.core.errors import GraphEditError
from graphedit.core.options import ROWS_PER_BATCH
from graphedit.data.batch import Batch, Wanted, normal, repeated, unique_names

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 50
_LONGEST_CELL = 1 << 26
_STAND_IN = "\udfff"  # For a separator of several characters. No decoded text holds it.
NO_HEADER = (
    "If its first line is data, name the columns with --columns. If they are not split, pass "
    "--separator"
)


class _Header(NamedTuple):
    """A line that might be the header, under one delimiter."""

    matches: int
    width: int
    line: int
    delimiter: str


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "), [])


def _find_header(lines: list[str], delimiters: str, wanted: Collection[str]) -> _Header:
    """The line and delimiter that first name most of the model's inputs. Above is a title."""
    names = {normal(name) for name in wanted}
    options = []
    for number, line in enumerate(lines):
        for delimiter in delimiters:
            cells = _cells(line, delimiter)
            matches = len(names.intersection(map(normal, cells)))
            options.append(_Header(matches, sum(map(bool, cells)), number, delimiter))
    return max(options, key=lambda h: (h.matches, -h.line if h.matches else 0, h.width))


def _without_header(lines: list[str], delimiters: str, width: int) -> _Header:
    """The delimiter that gives most lines a field for each of --columns."""

    def fit(delimiter: str) -> tuple[int, int]:
        widths = [len(_cells(line, delimiter)) for line in lines]
        return widths.count(width), min(widths)

    return _Header(width, width, 0, max(delimiters, key=fit))


def read_delimited(lines: Iterable[str], path: str, wanted: Wanted) -> Iterator[Batch]:
    separator, given = wanted.options.separator or "", list(wanted.options.columns)
    if is_long := len(separator) > 1:
        lines = (line.replace(separator, _STAND_IN) for line in lines)
    delimiters, lines = _STAND_IN if is_long else separator or _DELIMITERS, iter(lines)
    if not (start := list(itertools.islice(lines, _LINES_BEFORE_HEADER))):
        return
    line, start[0] = 1, start[0].lstrip("\ufeff")
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    try:
        if given:
            found = _without_header(start, delimiters, len(given))
        else:
            found = _find_header(start, delimiters, wanted.names)
        first, mark = start[found.line], found.delimiter
        spaced = first.count(f"{mark} ") >= (max(1, first.count(mark)) if given else 1)
        rest: Iterable[str] = itertools.chain(start[found.line :], lines)
        spaced = spaced and mark != " "
        # Hive and MovieLens write no quotes, so there a value may start with one of its own.
        quoted = any(_all_quoted(line, mark) for line in start[found.line :][:2])
        bare = not (mark.isprintable() or mark == "\t" or quoted)
        if not bare and _escapes_quotes(start[found.line :], mark):
            rest = _with_doubled_quotes(rest)
        quoting: Literal[0, 3] = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
        reader = csv.reader(
            rest, delimiter=mark, skipinitialspace=spaced, quoting=quoting, strict=True
        )
        header = given or next(reader)
        names = [name.strip().replace(_STAND_IN, separator) for name in header]
        while len(names) > 1 and not names[-1] and not given:
            names.pop()
        if given and [*map(normal, _cells(first, mark))] == [*map(normal, given)]:
            header = next(reader)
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
            if _is_filler(row, header, wanted.keeps_empty_rows):
                continue
            if len(row) != len(names) and (len(row) < len(names) or any(row[len(names) :])):
                advice = (
                    f"Put quotes around a value that holds {separator or mark!r}, or remove a line "
                    "that is no row"
                )
                raise GraphEditError(
                    f"{place} has {len(row)} fields, and {'--columns' if given else 'the header'} "
                    f"has {len(names)}. "
                    + ("Check it and --separator. " if given else "")
                    + (advice if found.matches else NO_HEADER)
                )
            if bare:
                row = list(map(_unquoted, row))
            elif is_long:
                row = [cell.replace(_STAND_IN, separator) for cell in row]
            rows.append(row[: len(names)])
            places.append(place)
            if len(rows) == ROWS_PER_BATCH:
                yield batch()
                rows, places = [], []
        if rows:
            yield batch()
    except csv.Error as error:
        why = str(error).replace(_STAND_IN, separator)
        raise GraphEditError(
            f"{path} line {line} is not valid CSV: {why}. Put quotes around a value that has any, "
            "and double its own. In Spark, set the option escape to a quote"
        ) from error


def _all_quoted(line: str, mark: str) -> bool:
    return (
        line.startswith('"')
        and line.rstrip().endswith('"')
        and line.count(mark) == line.count(f'"{mark}"')
    )


def _unquoted(cell: str) -> str:
    """A writer quotes only a value that needs it: an empty one, or one that has quotes."""
    needed = cell[:1] == '"' and re.fullmatch(r'""|"[^"]*(""[^"]*)+"', cell)
    return cell[1:-1].replace('""', '"') if needed else cell


def _escapes_quotes(lines: list[str], mark: str) -> bool:
    """Spark writes a backslash before a quote, which is not valid CSV."""

    def is_valid(given: Iterable[str]) -> bool:
        with contextlib.suppress(csv.Error):
            return bool(list(csv.reader(given, delimiter=mark, strict=True)))
        return False

    return not is_valid(lines) and is_valid(_with_doubled_quotes(lines))


def _with_doubled_quotes(lines: Iterable[str]) -> Iterator[str]:
    return (line.replace('\\"', '""') for line in lines)


def _is_filler(row: list[str], header: list[str], keeps_empty_rows: bool) -> bool:
    """A blank line, or the header again where files were joined."""
    if len(row) < 2:
        return not row or row[0].isspace()
    return row == header or not (keeps_empty_rows or any(row))

"""Rows as they were read, before any model's dtypes are applied to them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from graphedit.core.errors import GraphEditError
from graphedit.core.options import RowOptions
from graphedit.core.text import listed

# Known by its identity: a gap where the model has a default for one, and otherwise a NaN.
PANDAS_NAN = float("nan")
Column = Any  # An Arrow array, or a list of Python values.


class JsonNumber(float):
    """Keeps its spelling, so that a string input gets 1.10 and an id loses no digit."""

    text: str

    @classmethod
    def parse(cls, text: str) -> JsonNumber:
        number = cls(text)
        number.text = text
        return number


@dataclass(frozen=True)
class Wanted:
    """What the model will look for, which tells a header from a title and a request from a row."""

    names: Collection[str]
    only: str | None  # The column of its input, if it has just one.
    keeps_empty_rows: bool  # Otherwise a row of empty cells is a spreadsheet's blank line.
    shares_batch: bool  # Whether its inputs may have one first dimension.
    options: RowOptions


@dataclass
class Batch:
    """Some consecutive rows, by column."""

    columns: dict[str, Column]
    places: list[str]  # "rows.csv line 7"
    # Whole rows that go to a single string input as they are: tf.Examples, or \x02 features.
    records: list[bytes] | None = None
    serialised: bool = False  # The records are tf.Examples, and the columns their features.
    duplicated: frozenset[str] = field(default_factory=frozenset)  # Names that the header repeats.
    decimal_comma: bool = False

    def __len__(self) -> int:
        return len(self.places)

    def slice(self, start: int, stop: int) -> Batch:
        return Batch(
            {name: column[start:stop] for name, column in self.columns.items()},
            self.places[start:stop],
            self.records and self.records[start:stop],
            self.serialised,
            self.duplicated,
            self.decimal_comma,
        )

    def find(self, wanted: str) -> str | None:
        """The column of this name, or else the one that differs only in case and spacing."""
        alike = [name for name in self.columns if normal(name) == normal(wanted)]
        matches = [wanted] if wanted in self.columns else alike
        if len(matches) > 1 or self.duplicated.intersection(matches):
            raise GraphEditError(
                f"{self.origin}: more than one column could be {wanted!r} ({listed(alike)}). "
                "Rename or remove the others"
            )
        return matches[0] if matches else None

    @property
    def origin(self) -> str:
        return origin_of(self.places[0])


def origin_of(place: str) -> str:
    """The file or, in a log, the request."""
    return place.rsplit(" ", 2)[0]


def normal(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def values_of(column: Column) -> list[Any]:
    return column if isinstance(column, list) else column.to_pylist()


def from_dicts(rows: Sequence[dict[str, Any]], known: Iterable[str] = ()) -> dict[str, Column]:
    names = dict.fromkeys([*known, *(name for row in rows for name in row)])
    return {name: [row.get(name) for row in rows] for name in names}


def joined(batches: Sequence[Batch]) -> list[Batch]:
    """Joins neighbours that have the same columns, which rows of one file do."""
    runs: list[list[Batch]] = []
    for batch in batches:
        kind = list(batch.columns), batch.origin
        if not runs or kind != (list(runs[-1][0].columns), runs[-1][0].origin):
            runs.append([])
        runs[-1].append(batch)
    return [
        Batch(
            {name: _concatenated([b.columns[name] for b in run]) for name in run[0].columns},
            [place for batch in run for place in batch.places],
            run[0].records and [record for batch in run for record in batch.records or ()],
            run[0].serialised,
            run[0].duplicated,
            run[0].decimal_comma,
        )
        for run in runs
    ]


def _concatenated(columns: list[Column]) -> Column:
    """Arrow's types stay, since a float32 holds fewer digits of an id than Python's float."""
    if all(isinstance(column, pa.Array) and column.type == columns[0].type for column in columns):
        return pa.concat_arrays(columns)
    return [value for column in columns for value in values_of(column)]


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A categorical column as its values, and Polars' views as strings that Arrow computes on."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_dictionary(array.type):
        return plain(array.dictionary).take(array.indices)
    views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return array.cast(views[array.type]) if array.type in views else array


def from_arrow(table: pa.RecordBatch, origin: str, first: int) -> Batch:
    names, columns = table.schema.names, map(plain, table.columns)
    places = [f"{origin} row {number}" for number in range(first, first + len(table))]
    return Batch(
        dict(zip(unique_names(names), columns, strict=True)), places, duplicated=repeated(names)
    )


def repeated(names: Sequence[str]) -> frozenset[str]:
    return frozenset(
        name for name, unique in zip(names, unique_names(names), strict=True) if name != unique
    )


def unique_names(names: Sequence[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)

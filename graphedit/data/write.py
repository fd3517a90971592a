"""Writes rows with their results as CSV, JSON Lines or Parquet: whole, or not at all."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from graphedit.core import files
from graphedit.core.errors import GraphEditError, UsageError
from graphedit.core.text import listed
from graphedit.data.batch import Column, normal, values_of
from graphedit.data.lines import JsonNumber

Columns = dict[str, Column]
# A spreadsheet would run these. A signed number is no formula.
_FORMULA = re.compile(r"[=@\t\r]|[+-](?!([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?\Z)")


def writer_for(path: str) -> Callable[[Iterable[Columns]], None]:
    writers = {
        "csv": _write_csv,
        "jsonl": _write_json_lines,
        "ndjson": _write_json_lines,
        "parquet": _write_parquet,
    }
    if not (write := writers.get(path.rpartition(".")[2].lower())):
        raise UsageError(
            f"cannot tell a format from --output {path}. End it with .csv, .jsonl or .parquet"
        )

    def write_whole(batches: Iterable[Columns]) -> None:
        with files.replacing(path) as file:
            write(file, batches)

    return write_whole


def _aligned(batches: Iterable[Columns]) -> Iterator[Columns]:
    """Every batch under the first one's column names, in their order."""
    names: list[str] = []
    for batch in batches:
        names = names or list(batch)
        spelling = {**{normal(name): name for name in names}, **{name: name for name in names}}
        renamed = {
            spelling.get(n) or spelling.get(normal(n), n): column for n, column in batch.items()
        }
        if late := renamed.keys() - set(names):
            raise GraphEditError(
                f"the columns {listed(sorted(late))} appear only later in the input, and this "
                "format needs them from the start. Write .jsonl instead"
            )
        count = len(next(iter(batch.values())))
        yield {name: renamed.get(name, [None] * count) for name in names}


def _shortest(kind: pa.DataType, leaf: pa.DataType) -> pa.DataType | None:
    if pa.types.is_list(kind):
        return (inner := _shortest(kind.value_type, leaf)) and pa.list_(inner)
    return leaf if kind == pa.float32() else None


def _printed(column: Column) -> list[Any]:
    """Python values. A float32 goes by way of its shortest text, so 0.1 is not 0.10000000149."""
    if isinstance(column, pa.Array) and (as_text := _shortest(column.type, pa.string())):
        column = column.cast(as_text).cast(_shortest(column.type, pa.float64()))
    return values_of(column)


def _text(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_text).encode


def _to_json(value: Any) -> str:
    try:
        return _encode(value)
    except ValueError:  # JSON has no NaN or infinity, so they become null.
        return _encode(json.loads(json.dumps(value, default=_text), parse_constant=lambda _: None))


def _cell(value: Any) -> Any:
    if isinstance(value, JsonNumber):
        return value.text
    if value is None or isinstance(value, (int, float)):
        return value
    value = value if isinstance(value, (str, list, dict)) else _text(value)
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return _to_json(value)


def _write_csv(file: IO[bytes], batches: Iterable[Columns]) -> None:
    for number, batch in enumerate(_aligned(batches)):
        writer = csv.writer(text := io.StringIO())
        if not number:
            writer.writerow(map(_cell, batch))
        writer.writerows(
            zip(*(map(_cell, _printed(column)) for column in batch.values()), strict=True)
        )
        file.write(text.getvalue().encode(errors="backslashreplace"))


def _write_json_lines(file: IO[bytes], batches: Iterable[Columns]) -> None:
    for batch in batches:
        rows = zip(*map(_printed, batch.values()), strict=True)
        text = "".join(_to_json(dict(zip(batch, row, strict=True))) + "\n" for row in rows)
        file.write(text.encode(errors="backslashreplace"))


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Arrow's cast would drop the fields of an object that the type lacks."""
    if array.type != kind and pa.types.is_nested(kind):
        both = [pa.schema({"": option}) for option in (kind, array.type)]
        if pa.unify_schemas(both, promote_options="permissive") != both[0]:
            raise pa.ArrowInvalid(f"first {kind}, later {array.type}")
    return array.cast(kind)


def arrow_tables(batches: Iterable[Columns]) -> Iterator[pa.Table]:
    """The first batch fixes the column types."""
    schema = None
    for batch in _aligned(batches):
        arrays = {}
        for name, column in batch.items():
            try:
                array = pa.array(column) if isinstance(column, list) else column
                arrays[name] = _cast(array, schema.field(name).type) if schema else array
            except (pa.ArrowException, OverflowError, UnicodeEncodeError) as error:
                raise GraphEditError(
                    f"the values of column {name!r} have no single type ({error}). Write .jsonl or "
                    ".csv instead"
                ) from error
        yield (table := pa.table(arrays))
        schema = table.schema


def _write_parquet(file: IO[bytes], batches: Iterable[Columns]) -> None:
    tables = arrow_tables(batches)
    first = next(tables)
    with pq.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)

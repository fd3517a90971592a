"""Opens users' rows, from files or from Python, as a stream of batches."""

import codecs
import contextlib
import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphedit.core.errors import GraphEditError, UsageError
from graphedit.core.options import ROWS_PER_BATCH
from graphedit.data.batch import (
    PANDAS_NAN,
    Batch,
    Column,
    Wanted,
    from_arrow,
    plain,
    repeated,
    unique_names,
)
from graphedit.data.formats.delimited import read_delimited
from graphedit.data.formats.json_rows import read_json
from graphedit.data.formats.lines import SEPARATOR, read_labelled_lines
from graphedit.data.formats.opening import Stream, expand, partitions, streams
from graphedit.data.formats.records import is_tfrecord, read_examples

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1\x15", b"ARROW1\0\0", b"\xff" * 4
_UNREAD = {
    rb"(?s).{257}ustar": "a tar archive",
    rb"Obj\x01": "an Avro file",
    rb"ORC[^ -~]": "an ORC file",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet",
}


def is_path(data: object) -> bool:
    return isinstance(data, (str, os.PathLike))


def read_rows(data: Any, wanted: Wanted) -> Iterator[Batch]:
    if not is_path(data):
        yield from _read_memory(data)
        return
    for stream in (stream for path in expand(data) for stream in streams(path)):
        from_folders = partitions(data, stream)
        for batch in _read_stream(stream, wanted):
            for name, value in from_folders.items():
                batch.columns.setdefault(name, pa.array([value] * len(batch), pa.string()))
            yield batch


def _read_stream(stream: Stream, wanted: Wanted) -> Iterator[Batch]:
    """The content decides the format: exported files often have no extension, or a wrong one."""
    start, name = stream.start(), stream.name
    with stream.open() as file, contextlib.ExitStack() as stack:
        if stream.unpackers and start.startswith((_PARQUET, _ARROW_FILE)):  # Read from their end.
            shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()))
            file.seek(0)
        if is_tfrecord(start):
            yield from read_examples(file, name)
        elif start.startswith(_PARQUET):
            parquet = pq.ParquetFile(
                file, pre_buffer=False, buffer_size=1 << 16, coerce_int96_timestamp_unit="us"
            )
            yield from _read_arrow(parquet.iter_batches(ROWS_PER_BATCH, use_threads=False), name)
        elif start.startswith(_ARROW_FILE):
            arrow = pa.ipc.open_file(file)
            yield from _read_arrow(map(arrow.get_batch, range(arrow.num_record_batches)), name)
        elif start.startswith(_ARROW_STREAM):
            yield from _read_arrow(pa.ipc.open_stream(file), name)
        elif kinds := [kind for mark, kind in _UNREAD.items() if re.match(mark, start)]:
            raise GraphEditError(f"{name} is {kinds[0]}. Pass its rows as CSV, JSON or Parquet")
        else:
            yield from _read_text(file, start, name, wanted)


def _read_arrow(tables: Iterable[pa.RecordBatch], origin: str) -> Iterator[Batch]:
    done = 0
    for table in tables:
        for start in range(0, len(table), ROWS_PER_BATCH):
            yield from_arrow(table.slice(start, ROWS_PER_BATCH), origin, done + start + 1)
        done += len(table)


def _read_text(file: IO[bytes], start: bytes, path: str, wanted: Wanted) -> Iterator[Batch]:
    options = wanted.options
    codec, is_table = codecs.lookup(options.encoding).name, options.columns or options.separator
    try:
        head = start.decode(codec, "replace")
        first_line = head.lstrip("\ufeff").lstrip().partition("\n")[0]
        if "\0" in first_line:
            raise UnicodeError("UTF-16 without its mark, or no text at all")
        text = io.TextIOWrapper(file, codec, newline="")
        if SEPARATOR.decode() in first_line and not is_table:
            yield from read_labelled_lines(
                file if codec == "utf-8" else map(str.encode, text), path
            )
        elif _is_json(path, first_line, bool(is_table)):
            yield from read_json(text, path, wanted, first_line.startswith("["))
        else:
            yield from read_delimited(text, path, wanted)
    except UnicodeError as error:
        raise GraphEditError(
            f"{path} is not {codec.upper()} text. Pass --encoding with its codec, such as cp1252 "
            "or utf-16"
        ) from error


def _is_json(path: str, first_line: str, is_table: bool) -> bool:
    """Where the first line is no row but a title or a comment, only the name can tell."""
    ending = re.sub(r"\.(gz|bz2|xz|zst)$", "", path.lower()).rpartition(".")[2]
    if ending in ("json", "jsonl", "ndjson"):
        return True
    return not is_table and first_line.startswith("{" if ending in ("csv", "tsv") else ("{", "["))


def _read_memory(data: Any) -> Iterator[Batch]:
    if isinstance(data, (pa.Table, pa.RecordBatch)):
        yield from _read_arrow(pa.table(data).to_batches(), "the table")
        return
    if not (isinstance(data, Mapping) or hasattr(data, "iloc")):
        raise UsageError(
            f"cannot read rows from a {type(data).__name__}. Pass a path, a pandas DataFrame, an "
            "Arrow table or a dict of arrays"
        )
    names, columns = [str(name) for name in data], [getattr(c, "array", c) for _, c in data.items()]
    for name, column in zip(names, columns, strict=True):
        if isinstance(column, (str, bytes)) or not hasattr(column, "__len__"):
            raise UsageError(
                f"column {name!r} is a single value. Give a list, with one for each row"
            )
    lengths = {len(column) for column in columns}
    if len(lengths) > 1:
        raise UsageError(
            f"the columns have different lengths ({sorted(lengths)}). Give each one value a row"
        )
    count = max(lengths, default=0)
    for start in range(0, count, ROWS_PER_BATCH):
        stop = min(count, start + ROWS_PER_BATCH)
        parts = (_column(column[start:stop]) for column in columns)
        places = [f"the data row {number + 1}" for number in range(start, stop)]
        yield Batch(
            dict(zip(unique_names(names), parts, strict=True)), places, duplicated=repeated(names)
        )


def _column(values: Any) -> Column:
    if isinstance(values, (pa.Array, pa.ChunkedArray)):
        return plain(values)
    if hasattr(values, "isna"):  # From pandas.
        if values.dtype.kind not in "iufb" or values.isna().any():
            gap = PANDAS_NAN if values.dtype.kind == "f" else None
            return [gap if na else value for value, na in zip(values, values.isna(), strict=True)]
        values = np.asarray(values)
    elif hasattr(values, "numpy"):
        values = values.numpy()
    if isinstance(values, np.ndarray):
        if values.ndim == 1 and values.dtype.kind in "iufb":
            return pa.array(values)
        if values.dtype.kind != "f":  # A float's own type says how many digits it holds.
            return values.tolist()
    return list(values)

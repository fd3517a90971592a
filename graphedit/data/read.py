"""Opens users' rows, from files or from Python, as a stream of batches."""

import codecs
import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import IO, Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphedit.core import files
from graphedit.core.errors import GraphEditError, UsageError
from graphedit.core.options import ROWS_PER_BATCH
from graphedit.data.batch import PANDAS_NAN, Batch, Column, from_arrow, repeated, unique_names
from graphedit.data.delimited import read_delimited
from graphedit.data.lines import SEPARATOR, read_json_lines, read_labelled_lines
from graphedit.data.records import is_tfrecord, read_examples

_SNIFFED_BYTES = 1 << 16


class Wanted(NamedTuple):
    """What the model will look for, which tells a header from a title."""

    names: Collection[str]
    all_text: bool


def is_path(data: object) -> bool:
    return isinstance(data, (str, os.PathLike))


def expand(pattern: files.Path) -> list[str]:
    path = files.checked(pattern)
    with files.reading(path):
        if files.gfile.isdir(path):
            raise GraphEditError(
                f"{path} is a folder. Pass a file, or a pattern such as '{path}/*'"
            )
        found = [path] if files.gfile.exists(path) else _matches(path)
        if paths := [p for p in found if not files.gfile.isdir(p)]:
            return paths
    raise GraphEditError(f"there is no file {path}. Check the path")


def _matches(pattern: str) -> list[str]:
    """Without the checksums and markers that Spark and Hadoop leave beside their parts."""
    hidden = () if os.path.basename(pattern).startswith((".", "_")) else (".", "_")
    return sorted(
        p for p in files.gfile.glob(pattern) if not os.path.basename(p).startswith(hidden)
    )


def read_rows(data: Any, wanted: Wanted) -> Iterator[Batch]:
    if not is_path(data):
        yield from _read_memory(data)
        return
    for path in expand(data):
        yield from _read_file(path, wanted)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[IO[bytes], bool]]:
    try:
        with files.reading(path), files.open_file(path, "rb") as file:
            compressed = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if compressed else file, compressed
    except (EOFError, zlib.error, pa.ArrowInvalid) as error:
        raise GraphEditError(
            f"{path} is cut short or damaged: {error}. Copy the file again"
        ) from error
    except UnicodeDecodeError as error:
        raise GraphEditError(
            f"{path} is not UTF-8 text. Save it as CSV UTF-8, JSON Lines, Parquet or TFRecord"
        ) from error


def sniff_records(path: str) -> tuple[bool, bool]:
    """Whether the file is a TFRecord file, and whether it is compressed."""
    with _opened(path) as (file, compressed):
        return is_tfrecord(file.read(12)), compressed


def _read_file(path: str, wanted: Wanted) -> Iterator[Batch]:
    """The content decides the format: exported files often have no extension, or a wrong one."""
    with _opened(path) as (file, compressed):
        start = file.read(_SNIFFED_BYTES)
        file.seek(0)
        first_line = start.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0]
        if is_tfrecord(start):
            yield from read_examples(path, compressed)
        elif start.startswith(b"PAR1\x15"):
            yield from _read_parquet(file, path)
        elif SEPARATOR in first_line and b"\0" not in start:
            yield from read_labelled_lines(file, path)
        else:
            lines = io.TextIOWrapper(file, "utf-8-sig", newline="")
            if _is_json(path, first_line):
                yield from read_json_lines(lines, path)
            else:
                yield from read_delimited(lines, path, *wanted)


def _read_parquet(file: IO[bytes], path: str) -> Iterator[Batch]:
    done = 0
    try:
        parquet = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 16)
        for table in parquet.iter_batches(ROWS_PER_BATCH, use_threads=False):
            yield from_arrow(table, path, done + 1)
            done += len(table)
    except OSError as error:  # Arrow's class for a damaged page. Our own reads raise OpError.
        raise pa.ArrowInvalid(str(error)) from error


def _is_json(path: str, first_line: bytes) -> bool:
    """Where the first line is no row but a title or a comment, only the name can tell."""
    ending = path.lower().removesuffix(".gz").rpartition(".")[2]
    if first_line.startswith(b"["):
        return ending not in ("csv", "tsv")
    return first_line.startswith(b"{") or ending in ("json", "jsonl", "ndjson")


def _read_memory(data: Any) -> Iterator[Batch]:
    if isinstance(data, (pa.Table, pa.RecordBatch)):
        done = 0
        for table in pa.table(data).to_batches(ROWS_PER_BATCH):
            if len(table):
                yield from_arrow(table, "the table", done + 1)
            done += len(table)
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
        return values.to_pylist()
    if hasattr(values, "isna"):  # From pandas.
        if values.dtype.kind not in "iufb" or values.isna().any():
            gap = PANDAS_NAN if values.dtype.kind == "f" else None
            return [gap if na else value for value, na in zip(values, values.isna(), strict=True)]
        values = np.asarray(values)
    elif hasattr(values, "numpy"):
        values = values.numpy()
    if isinstance(values, np.ndarray):
        return (
            pa.array(values)
            if values.ndim == 1 and values.dtype.kind in "iufb"
            else values.tolist()
        )
    return list(values)

"""What a converted model's folder tells about its rows. It is read without TensorFlow."""

from __future__ import annotations

import base64
import dataclasses
import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError

from graphedit.core import files
from graphedit.core.checksums import ListedTable, masked, rows_per_range
from graphedit.core.entries import Hashing
from graphedit.core.errors import GraphEditError
from graphedit.core.tables import CHANGED_MARK, Blocks, Bytes, Ids, StoredTable
from graphedit.core.wire import fields
from graphedit.savedmodel.index_file import DamagedIndexError, read_index
from graphedit.savedmodel.record import CHECKPOINT, GRAPH_FILE

LISTING_FILE = "assets.extra/graphedit_checksums.json"
_FORMAT = 1
_INT64 = 9


def listing_bytes(digest: str, tables: Sequence[ListedTable]) -> bytes:
    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return base64.b64encode(zlib.compress(value.tobytes())).decode()
        return {name: v for name, v in vars(value).items() if v is not None and name != "unknown"}

    return json.dumps(
        {"format": _FORMAT, "digest": digest, "tables": tables}, default=plain
    ).encode()


def listed_size(table: StoredTable) -> int:
    """About what a table adds to the file: its description, and 8 bytes a range in base64."""
    return 200 + 11 * -(-table.shape[0] // rows_per_range(table))


def _damaged(path: str) -> GraphEditError:
    return GraphEditError(f"{path} is damaged. Copy the converted model again")


def read_listing(folder: str, digest: str) -> list[ListedTable] | None:
    """None for a model of the first release."""
    if not files.exists(path := files.join(folder, LISTING_FILE)):
        return None
    try:
        content = json.loads(files.read(path))
        if content["format"] > _FORMAT:
            raise GraphEditError(
                f"{path} has format {content['format']}. Upgrade graphedit to read it"
            )
        if content["digest"] != digest:
            raise _damaged(path)
        return [_build(ListedTable, table) for table in content["tables"]]
    except (ValueError, KeyError, TypeError, zlib.error) as error:
        raise _damaged(path) from error


def _build(kind: Any, stored: dict[str, Any]) -> Any:
    nested = {"stored": StoredTable, "base": StoredTable, "blocks": Blocks, "hashing": Hashing}
    given = {f.name: stored[f.name] for f in dataclasses.fields(kind) if f.name in stored}
    for name, value in given.items():
        if name in nested:
            given[name] = _build(nested[name], value)
        elif name in ("sums", "used"):
            array = np.frombuffer(zlib.decompress(base64.b64decode(value)), np.uint8)
            given[name] = array.view("<u8").reshape(2, -1) if name == "sums" else array
    return kind(**given)


def changed_rows(folder: str) -> dict[str, Bytes]:
    """A delta's bit for each row, by table, from the constants that the op itself reads."""
    found, path = {}, files.join(folder, GRAPH_FILE)
    try:
        graph = fields(*fields(*fields(files.read(path))[2])[2])
        functions = fields(*graph[2])[1]
        for node in (*graph[1], *(node for function in functions for node in fields(function)[3])):
            if CHANGED_MARK.encode() in node:
                attrs = {
                    pair[1][0].decode(): fields(*pair[2]) for pair in map(fields, fields(node)[5])
                }
                tensor = fields(*attrs["value"][8])
                # A single value is stored as a varint.
                single = fields(b"\x08" + b"".join(tensor[7]))[1] if tensor[7] else []
                content = b"".join(tensor[4]) or bytes(single)
                found[attrs[CHANGED_MARK][2][0].decode()] = np.frombuffer(content, np.uint8)
    except (DecodeError, LookupError, TypeError, ValueError) as error:
        raise _damaged(path) from error
    return found


def int64_tensors(folder: str, count: int, only: str | None) -> Iterator[Ids]:
    """Those of `count` values in a converted model's checkpoint, which has a single shard."""
    prefix = files.join(folder, CHECKPOINT)
    try:
        index = read_index(files.read(f"{prefix}.index"))
    except DamagedIndexError as error:
        raise _damaged(f"{prefix}.index") from error
    for key, stored in index.items():
        entry = {number: values[0] for number, values in fields(stored).items()}
        named = key and only in (None, key.decode(errors="surrogateescape"))
        if named and (entry.get(1), entry.get(5, 0)) == (_INT64, 8 * count):
            with files.reading(path := f"{prefix}.data-00000-of-00001"):
                content = files.RandomAccess(path).read_exactly(entry.get(4, 0), 8 * count)
            if masked(google_crc32c.value(content)) != entry.get(6, 0):
                raise _damaged(path)
            yield np.frombuffer(content, "<i8")

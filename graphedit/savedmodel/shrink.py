"""Writes a checkpoint without the moved tables, copying the rest as a stream."""

import itertools
import math
from collections.abc import Iterator

import google_crc32c
import tensorflow as tf
from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

from graphedit.core import files
from graphedit.core.checksums import masked
from graphedit.core.tables import CheckpointEdit, Shape, TensorInfo
from graphedit.savedmodel.checkpoint import Checkpoint, encode_key
from graphedit.savedmodel.index_file import write_index
from graphedit.savedmodel.rows import ModelRows


def shrunk_size(source: Checkpoint, edit: CheckpointEdit) -> int:
    kept = sum(info.size for key, info in source.tensors.items() if key not in edit.dropped)
    return kept + sum(8 * table.rows for table in edit.sorted_keys.values())


def _new_entry(dtype: str, shape: Shape, data: bytes) -> BundleEntryProto:
    return BundleEntryProto(
        dtype=tf.as_dtype(dtype).as_datatype_enum,
        shape=tf.TensorShape(shape).as_proto(),
        size=len(data),
        crc32c=masked(google_crc32c.value(data)),
    )


def _blank(info: TensorInfo) -> tuple[BundleEntryProto, bytes]:
    """Four rows of zeros or empty strings: a dense hash table cannot be restored with fewer."""
    count = math.prod(shape := (4, *info.shape[1:]))
    if info.dtype != "string":
        data = bytes(count * tf.as_dtype(info.dtype).size)
        return _new_entry(info.dtype, shape, data), data
    # Strings start with their lengths and a checksum. Checksums count a length as four bytes.
    checksum = masked(google_crc32c.value(lengths := bytes(4 * count))).to_bytes(4, "little")
    entry = _new_entry("string", shape, lengths + checksum)
    entry.size = count + len(checksum)
    return entry, bytes(count) + checksum


def write_shrunk(source: Checkpoint, edit: CheckpointEdit, prefix: str) -> None:
    header = BundleHeaderProto(num_shards=1, version=source.header.version)
    index = {b"": header.SerializeToString()}

    def entries() -> Iterator[tuple[bytes, BundleEntryProto, Iterator[bytes]]]:
        for key in sorted(source.tensors.keys() - edit.dropped):
            index[encode_key(key)] = source.index[encode_key(key)]  # It may list slices.
            for piece in source.pieces[key]:
                blocks = source.read_piece(key, piece, itertools.repeat(files.BLOCK_BYTES))
                yield piece.index_key, piece.entry, blocks
        for key, (dtype, shape) in edit.emptied.items():
            yield encode_key(key), _new_entry(dtype, shape, b""), iter(())
        for key in sorted(edit.cleared):
            entry, data = _blank(source.tensors[key])
            yield encode_key(key), entry, iter([data])
        for key, table in edit.sorted_keys.items():
            data = ModelRows(source).sorted_keys(table).tobytes()
            shape = (table.rows, *source.tensors[key].shape[1:])
            yield encode_key(key), _new_entry("int64", shape, data), iter([data])

    def data() -> Iterator[bytes]:
        offset = 0
        for key, original, blocks in entries():
            entry = BundleEntryProto()
            entry.CopyFrom(original)
            entry.shard_id, entry.offset = 0, offset
            index[key] = entry.SerializeToString()
            offset += entry.size
            yield from blocks

    files.write(f"{prefix}.data-00000-of-00001", data())
    files.write(f"{prefix}.index", write_index(index))

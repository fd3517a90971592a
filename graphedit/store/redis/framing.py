"""Encodes commands for many rows at once with numpy. Packing them one by one is 4 times slower."""

import binascii
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from graphedit.core.tables import Bytes, Ids

_KEYS_PER_COMMAND = 1000  # Redis serves nobody else while it runs a command.
_BYTES_PER_COMMAND, _LARGE_VALUE = 1 << 18, 1 << 14
_POWERS_OF_TEN = np.array([10**exponent for exponent in range(1, 20)], np.uint64)
_CRC_TABLE = np.array([binascii.crc_hqx(bytes([byte]), 0) for byte in range(256)], np.uint16)


def _bulk(text: bytes) -> bytes:
    return b"$%d\r\n%b\r\n" % (len(text), text)


def _arguments(
    head: bytes, prefix: bytes, digits: Bytes, rows: Bytes | None, tail: bytes = b""
) -> Bytes:
    """A line of bytes for each row: `head`, its key, its value if given, and `tail`."""
    count, length = digits.shape
    before = head + b"$%d\r\n" % (len(prefix) + length) + prefix
    line = before + bytes(length) + b"\r\n" + (b"" if rows is None else _bulk(bytes(rows.shape[1])))
    out = np.tile(np.frombuffer(line + tail, np.uint8), (count, 1))
    out[:, len(before) : len(before) + length] = digits
    if rows is not None:
        out[:, len(line) - 2 - rows.shape[1] : len(line) - 2] = rows
    return out


def _one_value(name: bytes, key: bytes, value: Bytes) -> bytes:
    """Copies the value once, where `_arguments` would do so three times."""
    head = b"*3\r\n" + _bulk(name) + _bulk(key) + b"$%d\r\n" % len(value)
    return b"".join((head, np.ascontiguousarray(value).data, b"\r\n"))


def many_key_commands(name: bytes, prefix: bytes, digits: Bytes, rows: Bytes | None) -> list[bytes]:
    """Commands such as MSET."""
    if rows is not None and rows.shape[1] > _LARGE_VALUE:
        return [
            _one_value(name, prefix + bytes(key), row)
            for key, row in zip(digits, rows, strict=True)
        ]
    lines = _arguments(b"", prefix, digits, rows)
    step = max(1, min(_KEYS_PER_COMMAND, _BYTES_PER_COMMAND // lines.shape[1]))
    parts = (lines[start : start + step] for start in range(0, len(lines), step))
    each = 1 if rows is None else 2
    return [b"*%d\r\n" % (1 + len(part) * each) + _bulk(name) + part.data for part in parts]


def one_key_commands(
    name: bytes, prefix: bytes, digits: Bytes, rows: Bytes | None, asking: bool
) -> bytes:
    """A command for each key. One with a value ends in NX, and so never overwrites."""
    head = b"*1\r\n$6\r\nASKING\r\n" * asking + b"*%d\r\n" % (2 if rows is None else 4)
    tail = b"" if rows is None else _bulk(b"NX")
    return _arguments(head + _bulk(name), prefix, digits, rows, tail).tobytes()


def slots(prefix: bytes, digits: Bytes) -> Ids:
    """Each key's cluster slot."""
    if re.match(rb"[^{]*\{[^}]+\}", prefix):  # A hash tag puts them all in one.
        return np.full(len(digits), key_slot(prefix), np.int64)
    crc = np.full(len(digits), binascii.crc_hqx(prefix, 0), np.uint16)
    for column in digits.T:
        crc = (crc << 8) ^ _CRC_TABLE[(crc >> 8) ^ column]
    return crc.astype(np.int64) % REDIS_CLUSTER_HASH_SLOTS


def decimal_ids(ids: Ids) -> Iterator[tuple[Ids, Bytes]]:
    """The ids as decimal text, grouped by length: positions, and a row of characters each."""
    negative = ids < 0
    magnitudes = np.where(negative, -ids, ids).view(np.uint64)
    lengths = np.searchsorted(_POWERS_OF_TEN, magnitudes, side="right") + 1 + negative
    for length in np.flatnonzero(np.bincount(lengths)):
        positions = np.flatnonzero(lengths == length)
        # Dividing is several times faster in 32 bits.
        left: Any = magnitudes[positions].astype(np.uint32 if length < 10 else np.uint64)
        text = np.empty((length, len(positions)), np.uint8)
        for column in range(length - 1, -1, -1):
            rest = left // 10
            text[column] = left - rest * 10 + ord("0")
            left = rest
        text[0, negative[positions]] = ord("-")
        yield positions, text.T

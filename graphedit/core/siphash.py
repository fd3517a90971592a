"""SipHash-2-4 of 128 bits, for many strings at once. ops/lookup/siphash.h must agree."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Words = NDArray[np.uint64]
_START = 0x736F6D6570736575, 0x646F72616E646F6D ^ 0xEE, 0x6C7967656E657261, 0x7465646279746573
_AT_ONCE = 8192  # The state then stays in the processor's cache.


def siphash(key: bytes, strings: pa.Array) -> Words:
    """Two rows: the low and the high word of each string's hash. `strings` is large_binary."""
    offsets = np.frombuffer(strings.buffers()[1], np.int64, len(strings) + 1, 8 * strings.offset)
    data = bytes(memoryview(strings.buffers()[2])[offsets[0] : offsets[-1]]) + bytes(8)
    word_at: Words = np.ndarray(len(data) - 7, np.uint64, data, strides=(1,))
    starts, lengths = offsets[:-1] - offsets[0], np.diff(offsets)
    out = np.empty((2, len(strings)), np.uint64)
    for count in np.unique(lengths >> 3):
        alike = np.flatnonzero(lengths >> 3 == count)
        for some in np.array_split(alike, -(-len(alike) // _AT_ONCE)):
            out[:, some] = _hash(key, word_at, starts[some], lengths[some].astype(np.uint64))
    return out


def _hash(key: bytes, word_at: Words, starts: NDArray[np.int64], lengths: Words) -> list[Words]:
    """The strings have the same number of whole words."""
    first = np.array(_START, np.uint64) ^ np.frombuffer(key * 2, np.uint64)
    state, whole = np.repeat(first[:, None], len(starts), 1), int(lengths[0]) >> 3
    for number in range(whole + 1):
        word: Any = word_at[starts + 8 * number]
        if number == whole:
            word = word & ((np.uint64(1) << (lengths % 8 * 8)) - 1) | lengths << 56
        state[3] ^= word
        _rounds(state, 2)
        state[0] ^= word
    halves = []
    for lane, mark in ((2, 0xEE), (1, 0xDD)):
        state[lane] ^= mark
        _rounds(state, 4)
        halves.append(np.bitwise_xor.reduce(state))
    return halves


def _rounds(state: Words, count: int) -> None:
    a, b, c, d = state
    for _ in range(count):
        for total, mixed, bits in ((a, b, 13), (c, d, 16), (a, d, 21), (c, b, 17)):
            total += mixed
            _rotate(mixed, bits)
            mixed ^= total
            if mixed is b:
                _rotate(total, 32)


def _rotate(words: Words, bits: int) -> None:
    carried = words >> (64 - bits)
    words <<= bits
    words |= carried

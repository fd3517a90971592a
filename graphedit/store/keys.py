"""The key format. ops/redis/keys.h is the other side of it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphedit.errors import UsageError
from graphedit.tables import Bytes, Ids, Location

REGISTRY_KEY = "graphedit:versions"  # A set of every version's stem.
_VERSION = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,199}")
_ROW = re.compile(rb"(.*)_(0|[1-9]\d{0,18})_(0|-?[1-9]\d{0,18})")
_LONGEST_PREFIX = 200
_POWERS_OF_TEN = np.array([10**exponent for exponent in range(1, 20)], np.uint64)


def is_version(text: str) -> bool:
    return bool(_VERSION.fullmatch(text))


@dataclass(frozen=True)
class VersionKeys:
    key_prefix: str
    version: str

    def __post_init__(self) -> None:
        if not is_version(self.version):
            raise UsageError(
                f"{self.version!r} cannot be a version. Pass --model_version with up to 200 "
                "letters, digits, '.', '_' or '-', not starting with '.'"
            )
        if not self.key_prefix.isprintable() or len(self.key_prefix) > _LONGEST_PREFIX:
            raise UsageError(f"--key_prefix takes up to {_LONGEST_PREFIX} printable characters")

    @property
    def stem(self) -> str:
        """Prefix "a" with version "1" has the row keys of version "a1", so both have one claim."""
        return self.key_prefix + self.version

    @property
    def manifest_key(self) -> str:
        return manifest_key(self.stem)

    @property
    def digest_key(self) -> str:
        return f"{self.stem}:digest"

    def drop_command(self, url: str) -> str:
        """For messages. Without its prefix, it would name another model's version."""
        words = [f"--redis_url={url}", f"--model_version={self.version}"]
        words += [f"--key_prefix={self.key_prefix}"] * bool(self.key_prefix)
        return f"`graphedit drop {shlex.join(words)} --yes`"

    def row_prefix(self, table_id: int) -> str:
        return f"{self.stem}_{table_id}_"

    def location(self, table_id: int, digest: str) -> Location:
        return Location(self.row_prefix(table_id), self.digest_key, digest)

    def row_pattern(self) -> str:
        """For SCAN. It also finds version 1_2 for version 1: `parse_row` tells them apart."""
        return re.sub(r"[\\*?\[\]]", r"\\\g<0>", self.stem) + "_*"

    def parse_row(self, key: bytes) -> tuple[int, int] | None:
        """The table id and row id, if this is one of the version's row keys."""
        found = _ROW.fullmatch(key)
        if not found or found[1] != self.stem.encode() or not -(2**63) <= int(found[3]) < 2**63:
            return None
        return int(found[2]), int(found[3])


def manifest_key(stem: str) -> str:
    return f"{stem}:manifest"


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

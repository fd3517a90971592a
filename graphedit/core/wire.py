"""Reads protocol buffers by field number, where their definitions would cost a whole library."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet


def fields(*messages: bytes) -> defaultdict[int, list[Any]]:
    """Several messages merge. Raises DecodeError."""
    found = defaultdict(list)
    message = Empty.FromString(b"".join(messages))
    for field in UnknownFieldSet(message):  # type: ignore[attr-defined]
        found[field.field_number].append(field.data)
    return found

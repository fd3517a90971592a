"""JSON: an object a line, an array of objects, and TensorFlow Serving's request bodies."""

from __future__ import annotations

import base64
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from graphedit.core.errors import GraphEditError
from graphedit.core.options import ROWS_PER_BATCH
from graphedit.data.batch import Batch, JsonNumber, Wanted, from_dicts, normal

_Placed = Iterator[tuple[str, Any]]
_BODY_KEYS = ("instances", "inputs", "examples")
_BODIES_LOOKED_AT = 64
_SPACE = re.compile(r"[\s\ufeff]*")
_LONGEST_TOKEN = 16  # A fault nearer than this to the end of what was read may be no fault.


def _bytes_or_object(fields: dict[str, Any]) -> Any:
    if len(fields) == 1 and isinstance(text := fields.get("b64"), str):
        return base64.b64decode(text + "=" * (-len(text) % 4), "-_", validate=True)
    return fields


_DECODER = json.JSONDecoder(parse_float=JsonNumber.parse, object_hook=_bytes_or_object)


def read_json(text: IO[str], path: str, wanted: Wanted, is_array: bool) -> Iterator[Batch]:
    known: dict[str, str] = {}  # Each column's first spelling, by its normal form.
    names: dict[str, str] = {}  # The column of each spelling.

    def respelt(row: dict[str, Any]) -> dict[str, Any]:
        for name in (name for name in row if name not in names):
            first = known.setdefault(normal(name), name)
            names[name] = name if first in row else first
        return {names[name]: value for name, value in row.items()}

    rows = _rows(_Document(text, path).values() if is_array else _objects(text, path), wanted)
    while some := list(itertools.islice(rows, ROWS_PER_BATCH)):
        cells = [respelt(row) for _, row in some]
        yield Batch(from_dicts(cells, names.values()), [place for place, _ in some])


def _invalid(path: str, line: int, error: Exception) -> GraphEditError:
    why = error.msg if isinstance(error, json.JSONDecodeError) else error
    return GraphEditError(
        f"{path} line {line} is not valid JSON: {why}. Write one whole object on each line, or "
        "one array of objects"
    )


def _objects(text: IO[str], path: str) -> _Placed:
    """One on each line, unless the first goes on over several."""
    is_first = True
    for number, line in enumerate(text, 1):
        if not (line := line.lstrip("\ufeff")).strip():
            continue
        try:
            value = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            if is_first and getattr(error, "pos", 0) >= len(line.rstrip()):
                yield from _Document(text, path, line, number).values()
                return
            raise _invalid(path, number, error) from error
        is_first = False
        yield f"{path} line {number}", value


class _Document:
    """Values that line ends do not separate. An array's items are read one at a time."""

    def __init__(self, text: IO[str], path: str, read: str = "", line: int = 1) -> None:
        self._text, self._path, self._held, self._at, self._line = text, path, read, 0, line

    def values(self) -> _Placed:
        places = (f"{self._path} item {number}" for number in itertools.count(1))
        while mark := self._peek():
            if mark != "[":
                yield next(places), self._value()
                continue
            self._at += 1
            while self._peek() != "]":
                yield next(places), self._value()
                if (mark := self._peek()) not in (",", "]"):
                    raise self._fault(ValueError("Expecting ',' or ']'"), self._at)
                self._at += mark == ","
            self._at += 1

    def _read_more(self) -> bool:
        if more := self._text.read(max(1 << 16, len(self._held) - self._at)):
            self._line += self._held.count("\n", 0, self._at)
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        while True:
            self._at = ((space := _SPACE.match(self._held, self._at)) and space.end()) or 0
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, self._at = _DECODER.raw_decode(self._held, self._at)
                return value
            except (ValueError, RecursionError) as error:
                at = getattr(error, "pos", self._at)
                cut = at > len(self._held) - _LONGEST_TOKEN or "Unterminated" in str(error)
                if not (cut and self._read_more()):
                    raise self._fault(error, at) from error

    def _fault(self, error: Exception, at: int) -> GraphEditError:
        return _invalid(self._path, self._line + self._held.count("\n", 0, at), error)


def _rows(values: Iterable[tuple[str, Any]], wanted: Wanted) -> _Placed:
    taken, values = {normal(name) for name in wanted.names}, iter(values)
    first = list(itertools.islice(values, _BODIES_LOOKED_AT))
    bodies = (
        v["inputs"] for _, v in first if isinstance(v, dict) and _body_key(v, taken) == "inputs"
    )
    # Inputs that share no batch dimension make one row, also where their lengths happen to agree.
    splits = wanted.shares_batch and all(_is_even(b) for b in bodies if isinstance(b, dict))
    for place, value in itertools.chain(first, values):
        if not isinstance(value, dict):
            raise GraphEditError(f"{place} is not a JSON object. Write an object for each row")
        if not (key := _body_key(value, taken)):
            yield place, value
            continue
        rows = value[key]
        if key == "inputs":
            columns = _named(rows, place, wanted)
            if not (splits and _is_even(columns)):
                yield place, columns
                continue
            cells = zip(*columns.values(), strict=True)
            rows = [dict(zip(columns, row, strict=True)) for row in cells]
        shared = value.get("context") if key == "examples" else None
        for number, row in enumerate(rows, 1):
            row = _named(row, place, wanted)
            yield f"{place} row {number}", {**shared, **row} if isinstance(shared, dict) else row


def _is_even(columns: dict[str, Any]) -> bool:
    lengths = {len(values) if isinstance(values, list) else None for values in columns.values()}
    return len(lengths) == 1 and None not in lengths


def _body_key(value: dict[str, Any], taken: set[str]) -> str | None:
    """None for a row, which may well have a column called "inputs"."""
    for key in _BODY_KEYS:
        if isinstance(content := value.get(key), (list, dict) if key == "inputs" else list):
            others = taken.intersection(map(normal, value.keys() - {key, "context"}))
            inner = content if isinstance(content, dict) else next(iter(content), None)
            if isinstance(inner, dict) and taken.intersection(map(normal, inner)):
                return key
            if not others and (
                key not in taken or isinstance(inner, dict) or "signature_name" in value
            ):
                return key
    return None


def _named(value: Any, place: str, wanted: Wanted) -> dict[str, Any]:
    """A request to a signature with one input may leave its name out."""
    if isinstance(value, dict):
        return value
    if wanted.only is None:
        raise GraphEditError(
            f"{place} has values without names, and the model takes several inputs. Name them, or "
            "pass --signature"
        )
    return {wanted.only: value}

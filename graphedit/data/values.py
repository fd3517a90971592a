"""Turns cells into a model's dtypes. Nothing is guessed, and no integer passes through a float."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from graphedit.core.errors import GraphEditError
from graphedit.data.batch import PANDAS_NAN, Batch, Column
from graphedit.data.lines import JsonNumber

# ".0" is how pandas writes integers beside a gap. ".000" could be a thousands separator.
_INTEGER = re.compile(r"([+-]?[0-9]{1,30})(\.00?)?")
_NUMBER = re.compile(
    r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|nan|inf(inity)?)", re.IGNORECASE
)
_DECIMAL_COMMA = re.compile(r"\s*[+-]?[0-9]+,[0-9]+([eE][+-]?[0-9]+)?\s*")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_DEEPEST_LIST = 16
_JSON = json.JSONDecoder(parse_float=JsonNumber.parse)


class BadValueError(ValueError):
    """Its text follows the value in a message."""


def bad_cell(place: str, column: str, value: Any, why: object) -> GraphEditError:
    shown = "an empty value" if is_gap(value) else repr(value)[:80]
    return GraphEditError(f"{place}, column {column!r}: {shown} {why}. Correct or remove that row")


def is_gap(value: Any) -> bool:
    return value is None or value is PANDAS_NAN or (isinstance(value, str) and not value.strip())


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(object if name == "string" else getattr(ml_dtypes, name, name))


def _string(value: Any) -> bytes:
    if isinstance(value, JsonNumber):
        value = value.text
    if isinstance(value, bytes):
        return value
    if isinstance(value, (str, int, np.integer, Decimal)) and not isinstance(value, bool):
        with contextlib.suppress(UnicodeEncodeError):
            return str(value).encode()
    raise BadValueError("is not text, which the model takes here")


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    return value.text if isinstance(value, JsonNumber) else str(value).strip()


def _integer(dtype: str) -> Callable[[Any], int]:
    limits = np.iinfo(numpy_dtype(dtype))

    def convert(value: Any) -> int:
        if isinstance(value, (float, np.floating)) and not isinstance(value, JsonNumber):
            if abs(value) >= 2 ** (
                np.finfo(type(value) if isinstance(value, np.floating) else float).nmant + 1
            ):
                raise BadValueError("is stored as a float, which has lost digits of so large an id")
            value = int(value) if float(value).is_integer() else value
        if not (
            digits := _INTEGER.fullmatch(_text(int(value) if isinstance(value, bool) else value))
        ):
            raise BadValueError(
                f"is not a whole number in plain digits, and the model takes {dtype}"
            )
        if not limits.min <= (number := int(digits[1])) <= limits.max:
            raise BadValueError(f"does not fit {dtype}")
        return number

    return convert


def _floating(dtype: str, decimal_comma: bool) -> Callable[[Any], float]:
    largest = float(ml_dtypes.finfo(numpy_dtype(dtype)).max) * (1 + 2**-25)

    def convert(value: Any) -> float:
        text = _text(int(value) if isinstance(value, bool) else value)
        if decimal_comma and "." in text:
            raise BadValueError(
                "has a point, where other values of the column have a decimal comma"
            )
        if not _NUMBER.fullmatch(text := text.replace(",", ".") if decimal_comma else text):
            raise BadValueError(f"is not a number such as 1234.5, and the model takes {dtype}")
        if abs(number := float(text)) > largest and (
            math.isfinite(number) or "inf" not in text.lower()
        ):
            raise BadValueError(f"does not fit {dtype}")
        return number

    return convert


def _boolean(value: Any) -> bool:
    if (result := _BOOLEANS.get(_text(value).lower())) is None:
        raise BadValueError("is not true or false, which the model takes here")
    return result


def can_convert(dtype: str) -> bool:
    return dtype in ("string", "bool", "bfloat16") or bool(
        re.fullmatch(r"(u?int|float)(8|16|32|64)", dtype)
    )


def converter(dtype: str, batch: Batch, values: list[Any]) -> Callable[[Any], Any]:
    """For one value of the column `values`."""
    if dtype in ("string", "bool"):
        return _string if dtype == "string" else _boolean
    if "int" in dtype:
        return _integer(dtype)
    commas = batch.decimal_comma and any(
        isinstance(v, str) and _DECIMAL_COMMA.fullmatch(v) for v in values
    )
    return _floating(dtype, commas)


def _list_in(text: str) -> Any:
    """A list as JSON, or as pandas writes it. Other text in brackets, such as [CLS], is a value."""
    with contextlib.suppress(ValueError, RecursionError):
        return _JSON.decode(text)
    with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        # numpy leaves out the commas, and Python would then join the strings.
        if repr(parsed := ast.literal_eval(text.strip())) == text.strip():
            return parsed
    if re.match(r"[\s\[]+['\"]", text):
        raise BadValueError('is no list such as ["a", "b"]')
    return text


def nested(value: Any, convert: Callable[[Any], Any], lists_in_text: bool, depth: int = 0) -> Any:
    """Converts a value, or each value of a list."""
    if lists_in_text and isinstance(value, str) and value.lstrip().startswith("["):
        value = _list_in(value)
    if not isinstance(value, (list, tuple, np.ndarray)):
        return convert(value)
    if depth == _DEEPEST_LIST:
        raise BadValueError(f"has lists more than {_DEEPEST_LIST} deep")
    return [nested(item, convert, False, depth + 1) for item in value]


def convert_quickly(column: Column, dtype: str) -> NDArray[Any] | None:
    """A whole column of plain values at once, or None if any needs a closer look."""
    if not isinstance(column, pa.Array) or column.null_count:
        return None
    kind, is_text = (
        column.type,
        pa.types.is_string(column.type) or pa.types.is_large_string(column.type),
    )
    with contextlib.suppress(pa.ArrowInvalid):
        if dtype == "string" and is_text:
            return np.asarray(column.cast(pa.large_binary()).to_numpy(zero_copy_only=False))
        if "int" in dtype and pa.types.is_integer(kind):
            return np.asarray(column.cast(dtype))
        if (
            "int" in dtype
            and is_text
            and not pc.any(pc.match_substring(column, "x", ignore_case=True)).as_py()
        ):
            return np.asarray(column.cast(dtype))  # Arrow would also take hexadecimal.
        if dtype in ("float32", "float64") and (
            is_text or pa.types.is_floating(kind) or pa.types.is_integer(kind)
        ):
            numbers = np.asarray(column.cast("float64").cast(dtype, safe=False))
            return None if np.isinf(numbers).any() else numbers
    return None

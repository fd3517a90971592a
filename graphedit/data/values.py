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

from graphedit.data.batch import PANDAS_NAN, Column, JsonNumber

# ".0" is how pandas writes integers beside a gap. ".000" could be a thousands separator.
_INTEGER = re.compile(r"([+-]?[0-9]{1,30})(\.0{0,2})?")
_SPARK_FLOAT = re.compile(r"-?[0-9]\.[0-9]+E[0-9]{1,2}")  # A spreadsheet's rounded one has "E+".
_ROUNDED_FLOAT = re.compile(r"[+-]?[0-9]([.,][0-9]*)?[eE]\+[0-9]+")
_NUMBER = re.compile(
    r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|nan|inf(inity)?)", re.IGNORECASE
)
_DECIMAL_COMMA = re.compile(r"\s*[+-]?[0-9]+,[0-9]+([eE][+-]?[0-9]+)?\s*")
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_MISSING_NUMBER = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?")
_MISSING_TEXT = ("\\N", "<NA>")  # The others are also words: NA is Namibia.
_LOST_DIGITS = "went through a float, which has lost digits of so large an id"
_DEEPEST_LIST = 16
_JSON = json.JSONDecoder(parse_float=JsonNumber.parse)
_TUPLE = re.compile(r"""\((['"]|-?[0-9.]+,).*\)""")
_LIST_TOKEN = re.compile(
    r"""\s*,?\s*(?:np\.\w+\()?([\[\]]|b?'(?:[^'\\]|\\.)*'|b?"(?:[^"\\]|\\.)*"|[^][\s,()'"]+)\)?"""
)


class BadValueError(ValueError):
    """Its text follows the value in a message."""


def is_gap(value: Any) -> bool:
    return value is None or value is PANDAS_NAN or (isinstance(value, str) and not value.strip())


def is_missing(value: Any, dtype: str) -> bool:
    """What --input_default fills."""
    if isinstance(value, str):
        return (
            value in _MISSING_TEXT if dtype == "string" else _text(value).lower() in _MISSING_NUMBER
        )
    return value is None or (isinstance(value, (float, np.floating)) and math.isnan(value))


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


def _number_text(value: Any) -> str:
    text = _text(value)
    return {"true": "1", "false": "0"}.get(text.lower(), text)


def _integer(dtype: str, float_bits: int) -> Callable[[Any], int]:
    limits = np.iinfo(numpy_dtype(dtype))

    def convert(value: Any) -> int:
        text, exact_below = _number_text(value), math.inf
        if isinstance(value, (float, np.floating)) and not isinstance(value, JsonNumber):
            own_bits = np.finfo(type(value)).nmant + 1
            text, exact_below = f"{Decimal(float(value)):f}", 2 ** min(float_bits, own_bits)
        elif isinstance(value, Decimal):
            text = re.sub(r"\.0*$", "", f"{value:f}")
        elif _SPARK_FLOAT.fullmatch(text):
            text, exact_below = f"{Decimal(text):f}", 2**53
        elif "." in text:
            exact_below = 2**53
        if not (digits := _INTEGER.fullmatch(text)):
            raise BadValueError(
                f"may have lost digits in a float or a spreadsheet, and the model takes {dtype}"
                if _ROUNDED_FLOAT.fullmatch(text)
                else f"is not a whole number in plain digits, and the model takes {dtype}"
            )
        if abs(number := int(digits[1])) >= exact_below:
            raise BadValueError(_LOST_DIGITS)
        if not limits.min <= number <= limits.max:
            raise BadValueError(f"does not fit {dtype}")
        return number

    return convert


def _floating(dtype: str, decimal_comma: bool) -> Callable[[Any], float]:
    largest = float(ml_dtypes.finfo(numpy_dtype(dtype)).max) * (1 + 2**-25)

    def convert(value: Any) -> float:
        text = _number_text(value)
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


def converter(
    dtype: str, decimal_comma: bool = False, float_bits: int = 53
) -> Callable[[Any], Any]:
    if dtype in ("string", "bool"):
        return _string if dtype == "string" else _boolean
    return _integer(dtype, float_bits) if "int" in dtype else _floating(dtype, decimal_comma)


def has_decimal_comma(values: list[Any]) -> bool:
    return any(isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value) for value in values)


def _list_in(text: str) -> Any:
    """A list as JSON, Python or numpy write it. Other text in brackets, like [CLS], is a value."""
    with contextlib.suppress(ValueError, RecursionError):
        return _JSON.decode(text)
    with contextlib.suppress(ValueError, SyntaxError, IndexError):
        return _printed_list(text.strip())
    if re.match(r"[\s\[]+['\"]|.*(,|\.\.\.).*\]\s*$", text, re.DOTALL):
        raise BadValueError('is no whole list such as [1, 2] or ["a", "b"]')
    return text


def _printed_list(text: str) -> Any:
    stack: list[list[Any]] = [[]]
    at = 0
    while token := _LIST_TOKEN.match(text, at):
        word, at = token[1], token.end()
        if word == "[":
            stack.append([])
        elif word == "]":
            stack[-2].append(stack.pop())
        elif _NUMBER.fullmatch(word):
            stack[-1].append(JsonNumber.parse(word))
        elif (item := ast.literal_eval(word)) is ...:
            raise ValueError("numpy has left values out")
        else:
            stack[-1].append(item)
    if at < len(text) or list(map(len, stack)) != [1]:
        raise ValueError("it is not one whole list")
    return stack[0][0]


def nested(value: Any, convert: Callable[[Any], Any], lists_in_text: bool, depth: int = 0) -> Any:
    """Converts a value, or each value of a list."""
    if lists_in_text and isinstance(value, str) and value.lstrip().startswith("["):
        value = _list_in(value)
    elif lists_in_text and isinstance(value, str) and _TUPLE.fullmatch(value):
        value = _list_in(f"[{value[1:-1].rstrip(',')}]")
    if not isinstance(value, (list, tuple, np.ndarray)):
        return convert(value)
    if depth == _DEEPEST_LIST:
        raise BadValueError(f"has lists more than {_DEEPEST_LIST} deep")
    return [nested(item, convert, False, depth + 1) for item in value]


def missing_cells(column: pa.Array, dtype: str) -> pa.Array:
    """`is_missing` for a whole column."""
    gaps = pc.is_null(column, nan_is_null=True)
    if not _is_text(column):
        return gaps
    if dtype == "string":
        return pc.or_(gaps, pc.is_in(column, pa.array(_MISSING_TEXT, column.type)))
    words = pc.utf8_lower(pc.utf8_trim_whitespace(column))
    return pc.or_(gaps, pc.is_in(words, pa.array(_MISSING_NUMBER, column.type)))


def _is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def convert_quickly(column: Column, dtype: str) -> NDArray[Any] | None:
    """A whole column of plain values at once, or None if any needs a closer look."""
    if not isinstance(column, pa.Array) or column.null_count:
        return None
    kind, is_text = column.type, _is_text(column)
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

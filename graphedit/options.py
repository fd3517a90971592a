"""Arguments that several verbs share, checked before any work starts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphedit.errors import UsageError

STORED_FORMATS = ("float16", "bfloat16", "int8")
GROUP_WEIGHTINGS = ("uniform", "count", "sqrt", "log")
Names = str | Sequence[str]


def as_list(names: Names | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def split_names(names: Names | None) -> list[str]:
    """Accepts "a,b" as well as ["a", "b"]."""
    return [part.strip() for name in as_list(names) for part in name.split(",") if part.strip()]


def require_range(flag: str, value: float | None, least: float, most: float = math.inf) -> None:
    if value is not None and not (least <= value <= most and math.isfinite(value)):
        limit = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:,}"
        raise UsageError(f"--{flag} is {value}. It must be {limit}")


def require_time_out(milliseconds: int | None) -> None:
    require_range("time_out", milliseconds, 1, 2**31 - 1)


def require_upload_rate(mb_per_second: float | None) -> None:
    require_range("max_upload_mb_per_s", mb_per_second, 0.001)


def require_replica_wait(seconds: float) -> None:
    require_range("replica_wait_s", seconds, 0)


def require_choice(flag: str, value: str | None, choices: Iterable[str]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f"--{flag} is {value!r}. Choose from {', '.join(choices)}")


@dataclass(frozen=True)
class SampleOptions:
    """Which rows to verify on, and how closely."""

    test_data_path: Any = None
    test_rows: int = 256
    stratify_by: Sequence[str] = ()
    group_weighting: str = "uniform"
    seed: int = 0
    synthetic: bool = False
    input_map: Mapping[str, str] = field(default_factory=dict)
    signature: str | None = None
    atol: float | None = None
    rtol: float | None = None
    smoke_only: bool = False

    def __post_init__(self) -> None:
        require_range("test_rows", self.test_rows, 1)
        require_choice("group_weighting", self.group_weighting, GROUP_WEIGHTINGS)
        for flag in ("seed", "atol", "rtol"):
            require_range(flag, getattr(self, flag), 0)
        if self.synthetic and self.test_data_path is not None:
            raise UsageError(
                "--synthetic makes up rows, so it cannot be combined with --test_data_path"
            )
        if self.stratify_by and self.test_data_path is None:
            raise UsageError("--stratify_by needs --test_data_path")

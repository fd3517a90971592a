"""Interleaved timing, and printing the results."""

from __future__ import annotations

import multiprocessing
import os
import random
import re
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

# Runs this many requests, and gives the seconds that each took.
Contestant = Callable[[int], list[float]]
_BLOCK = 10
LAYOUTS = "keys", "packed"


@dataclass(frozen=True)
class Bench:
    folder: Path
    quick: bool

    def sized(self, count: float) -> int:
        return max(1, int(count / (100 if self.quick else 1)))

    def probe(self, *words: object) -> dict[str, float]:
        """One job of probe.py in a new process. A quick run forks it, with TensorFlow loaded."""
        from tools.benchmark import probe

        context = multiprocessing.get_context("forkserver" if self.quick else "spawn")
        context.set_forkserver_preload([probe.__name__])
        with ProcessPoolExecutor(1, context) as process:
            return process.submit(probe.run, dict(os.environ), *map(str, words)).result()


@dataclass(frozen=True)
class Latency:
    p50: float
    p99: float

    def __str__(self) -> str:
        return f"{self.p50 * 1e6:,.0f} / {self.p99 * 1e6:,.0f}"


def timed(call: Callable[..., object], draw: Callable[[], Sequence[Any]]) -> Contestant:
    """Each request is drawn afresh, outside the clock."""

    def run(count: int) -> list[float]:
        seconds = []
        for request in [draw() for _ in range(count)]:
            start = time.perf_counter()
            call(*request)
            seconds.append(time.perf_counter() - start)
        return seconds

    return run


def interleave(contestants: Mapping[str, Contestant], rounds: int) -> dict[str, Latency]:
    """Short blocks in shuffled turns, so that drift in the machine's speed hits all alike."""
    order, generator = list(contestants), random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in order}
    for name in order:
        contestants[name](4 * _BLOCK)
    for _ in range(rounds):
        generator.shuffle(order)
        for name in order:
            # The first of a block still competes with the last contestant's spinning threads.
            seconds[name] += contestants[name](_BLOCK + 1)[1:]
    return {name: Latency(*np.percentile(all_, [50, 99])) for name, all_ in seconds.items()}


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def describe_machine() -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    redis = subprocess.check_output(["redis-server", "--version"], text=True).split()[2]
    return (
        f"{os.cpu_count()} cores of {next(iter(processor), os.uname().machine)}, "
        f"TensorFlow {version('tensorflow')}, Redis {redis.removeprefix('v=')} on loopback. "
        "Latencies are p50 / p99 in microseconds."
    )

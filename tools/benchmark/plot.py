"""Draws the cached lookups: a bar for each median, and a line up to the 99th percentile."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from tools.benchmark.lookups import ZIPF, Results


def draw(results: Results, path: Path) -> None:
    figure = Figure((9, 2.6), layout="constrained")
    figure.suptitle(f"26 tables, Zipf({ZIPF}) ids: median latency, with a line to p99")
    for axes, (batch, got) in zip(
        figure.subplots(1, len(results), sharey=True), results.items(), strict=True
    ):
        medians = [latency.p50 * 1e3 for latency in got.values()]
        tails = [[0.0] * len(got), [(latency.p99 - latency.p50) * 1e3 for latency in got.values()]]
        colours = ["tab:blue" if name == "converted" else "silver" for name in got]
        axes.barh(list(got), medians, xerr=tails, color=colours)
        axes.set(title=f"batch {batch}", xlabel="milliseconds", ylim=(len(got) - 0.5, -0.5))
    figure.savefig(path, dpi=110)

"""Ten times the graph."""

from __future__ import annotations

from tools.benchmark import exports
from tools.benchmark.timing import Bench, print_table


def run(bench: Bench) -> None:
    table: list[list[object]] = []
    for columns in (bench.sized(100), bench.sized(1000)):
        exports.feature_columns(path := bench.folder / "columns" / str(columns), columns, parts=2)
        got = bench.probe("rewrite", path)
        table.append([f"{columns:,}", f"{got['nodes']:,}", got["seconds"]])
    print_table("Planning and rewriting", ["feature columns", "nodes", "seconds"], table)

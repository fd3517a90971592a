"""Ten times the graph, and ten times the rows to predict."""

from __future__ import annotations

import numpy as np

import graphedit
from graphedit.store.redis.local import redis_server
from tools.benchmark import exports
from tools.benchmark.serving import table_values
from tools.benchmark.timing import Bench, print_table, probe


def run(bench: Bench) -> None:
    table: list[list[object]] = []
    for columns in (bench.sized(100), bench.sized(1000)):
        exports.feature_columns(path := bench.folder / "columns" / str(columns), columns, parts=2)
        got = probe("rewrite", path)
        table.append([f"{columns:,}", f"{got['nodes']:,}", got["seconds"]])
    print_table("Planning and rewriting", ["feature columns", "nodes", "seconds"], table)

    original = exports.gathers(bench.folder / "predict" / "1", [table_values(0, 10_000)])
    rows, table = bench.folder / "rows.csv", []
    with redis_server() as url:
        converted = graphedit.convert(original, bench.folder / "predicting", url).path
        for count in (bench.sized(2e5), bench.sized(2e6)):
            np.savetxt(rows, np.arange(count) % 10_000, "%d", header="ids_00", comments="")
            got = probe("predict", converted, rows, bench.folder / "scores.parquet")
            table.append([f"{count:,}", got["seconds"], round(got["peak_mb"])])
    print_table("Predicting from CSV to Parquet", ["rows", "seconds", "peak MiB"], table)

"""26 tables of 64-byte rows: without a cache against the wire, and with one against TFRA."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import graphedit
from graphedit.store.redis.local import RedisServer
from tools.benchmark import exports
from tools.benchmark.floor import Floor
from tools.benchmark.rival import Rival
from tools.benchmark.serving import TABLES, Call, Ids, load
from tools.benchmark.timing import Bench, Latency, interleave, print_table, probe, timed
from tools.cluster import cluster

BATCHES, ZIPF = (1, 32, 256), 1.05
_CACHE_BYTES_PER_ROW = 105  # 64 of them are the row, and the rest is bookkeeping.
Results = dict[int, dict[str, Latency]]


def run(bench: Bench, all_rows: int, tfra_python: Path | None) -> Results:
    rows, folder = all_rows // TABLES, bench.folder / f"lookups_{all_rows}"
    original = exports.standard(folder / "1", rows)
    before = load(original)
    with RedisServer("--save", "") as server:
        converted = graphedit.convert(original, folder / "out", server.url, time_out=10_000).path
        _uncached(bench, rows, before, converted, [server])
        results = _cached(bench, rows, before, converted, server, tfra_python)
        loads = {"original": probe("serve", original), "converted": probe("serve", converted)}
        print_table(
            f"A serving process, {all_rows:,} rows",
            ["model", "seconds to the first answer", "MiB beyond TensorFlow's"],
            [[name, got["seconds"], round(got["growth_mb"])] for name, got in loads.items()],
        )
    with cluster() as nodes:
        converted = graphedit.convert(original, folder / "out3", nodes[0].url, time_out=10_000).path
        _uncached(bench, rows, before, converted, nodes)
    return results


def _uncached(
    bench: Bench, rows: int, before: Call, converted: str, servers: Sequence[RedisServer]
) -> None:
    os.environ["GRAPHEDIT_CACHE_MB"] = "0"
    after, floor, table = load(converted), Floor([server.port for server in servers]), []
    for batch in BATCHES:
        draw = Ids(rows, batch)
        np.testing.assert_array_equal(before(*(request := draw())), after(*request))
        got = interleave(
            {
                "floor": timed(floor.run, lambda ids=draw: floor.plan(ids())),  # type: ignore[misc]
                "original": timed(before, draw),
                "converted": timed(after, draw),
            },
            bench.sized(200),
        )
        added = got["converted"].p50 - got["original"].p50
        table.append([batch, *got.values(), added / got["floor"].p50])
    where, raw = ("one server", "MGET") if len(servers) == 1 else ("three nodes", "GETs")
    print_table(
        f"No cache, uniform ids, {rows * TABLES:,} rows on {where}",
        ["batch", f"raw {raw}", "original", "converted", f"added / raw {raw}"],
        table,
    )


def _cached(
    bench: Bench, rows: int, before: Call, converted: str, server: RedisServer, python: Path | None
) -> Results:
    megabytes = max(1, round(rows * TABLES / 10 * _CACHE_BYTES_PER_ROW / 2**20))
    os.environ["GRAPHEDIT_CACHE_MB"] = str(megabytes)
    after, warming = load(converted), Ids(rows, 256, ZIPF)
    for _ in range(rows // 50):
        after(*warming())
    results, table = {}, []
    with contextlib.ExitStack() as stack:
        rival = (
            stack.enter_context(Rival(python, server.port, rows, bench.folder)) if python else None
        )
        for batch in BATCHES:
            draw, start = Ids(rows, batch, ZIPF), graphedit.stats()["1"]
            contestants = {"original": timed(before, draw), "converted": timed(after, draw)}
            others = rival.contestants(batch, ZIPF) if rival else {}
            got = interleave({**contestants, **others}, bench.sized(200))
            hits, asked = (graphedit.stats()["1"][k] - start[k] for k in ("cache_hits", "rows"))
            results[batch] = got
            ratios = [got["converted"].p50 / theirs.p50 for theirs in list(got.values())[2:]]
            table.append([batch, *got.values(), f"{hits / asked:.0%}", *ratios])
    names = list(results[1])
    print_table(
        f"A warm cache of {megabytes} MiB, Zipf({ZIPF}) ids, {rows * TABLES:,} rows",
        ["batch", *names, "hit rate", *(f"converted / {name}" for name in names[2:])],
        table,
    )
    return results

"""Holds the same rows in TFRA's Redis tables, and times the requests that rival.py orders."""

from __future__ import annotations

import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_recommenders_addons import dynamic_embedding

from tools.benchmark.serving import TABLES, WIDTH, Ids, session_callable, table_values
from tools.benchmark.timing import timed

v1 = tf.compat.v1


def redis_table(name: str, port: int) -> Any:
    settings = {
        "redis_connection_mode": 2,  # A single server.
        "redis_host_ip": ["127.0.0.1"],
        "redis_host_port": [port],
        "redis_conn_pool_size": 32,
        "storage_slice": 1,  # One hash for each table, so one HMGET for each lookup.
        "keys_sending_size": 8192,
        "table_store_mode": 2,  # Nothing is saved or restored.
    }
    (path := Path(sys.argv[3], "tfra.json")).write_text(json.dumps(settings))
    config = dynamic_embedding.RedisTableConfig(redis_config_abs_dir=str(path))
    zeros = tf.zeros([WIDTH])
    return dynamic_embedding.RedisTable(tf.int64, tf.float32, zeros, name=name, config=config)


def lookup(table: Any, ids: Any, distinct: bool) -> Any:
    if not distinct:
        return table.lookup(ids)
    unique, places = tf.unique(ids)
    return tf.gather(table.lookup(unique), places)


def main(port: int, rows: int) -> None:
    session = v1.Session()
    tables = [redis_table(f"table_{number}", port) for number in range(TABLES)]
    merged = redis_table("merged", port)
    keys, values = v1.placeholder(tf.int64, [None]), v1.placeholder(tf.float32, [None, WIDTH])
    for inserts in (
        [table.insert(keys, values) for table in tables],
        [merged.insert(keys + number * rows, values) for number in range(TABLES)],
    ):
        sys.stdin.readline()
        seconds = 0.0
        for number, insert in enumerate(inserts):
            stored, start = table_values(number, rows), time.perf_counter()
            for part in np.array_split(np.arange(rows), rows // 4096 + 1):
                session.run(insert, {keys: part, values: stored[part]})
            seconds += time.perf_counter() - start
        print("\nanswer", [seconds], flush=True)

    ids, calls = [v1.placeholder(tf.int64, [None]) for _ in tables], {}
    shifted = tf.reshape(tf.stack(ids, 1) + np.arange(TABLES) * rows, [-1])
    for distinct in (False, True):
        apart = [lookup(table, given, distinct) for table, given in zip(tables, ids, strict=True)]
        together = tf.reshape(lookup(merged, shifted, distinct), [-1, TABLES * WIDTH])
        for name, output in (("26 tables", tf.concat(apart, 1)), ("merged", together)):
            call = session_callable(session, [given.name for given in ids], [output.name])
            np.testing.assert_array_equal(call(*[np.array([7])] * TABLES)[0][0, -WIDTH:], stored[7])
            calls[name, distinct] = call

    draws = functools.cache(Ids)
    for name, distinct, batch, exponent, count in map(json.loads, sys.stdin):
        took = timed(calls[name, distinct], draws(rows, batch, exponent))(count)
        print("\nanswer", json.dumps(took), flush=True)


with tf.Graph().as_default():
    main(int(sys.argv[1]), int(sys.argv[2]))

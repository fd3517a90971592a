"""Gathers inside XlaCallModule."""

import importlib.util
import subprocess
import sys

import pytest
from support import models
from support.models import assert_same, verdicts

import graphedit

EXPORTS = """
import sys, jax, jax.numpy as jnp, numpy as np, tensorflow as tf
from jax.experimental import jax2tf
A, B = (np.random.default_rng(n).normal(size=(50, 4)).astype("f") for n in (0, 1))
LARGE = np.random.default_rng(2).normal(size=(5000, 4)).astype("f")
FUNCTIONS = {
    "filled": lambda a, b, i: jnp.take(a, i, axis=0) + jnp.take(b, i * 7 % 50, axis=0),
    "clipped": lambda a, b, i: jnp.take(a, i, 0, mode="clip") * jnp.take(b, i, 0, mode="wrap"),
    "shared and pooled": lambda a, b, i: a[i].mean(1) + a[i[:, 0]] + b[i.astype("uint8")].sum(1),
    "converted": lambda a, b, i: (a.astype("bfloat16")[i] + b[i]).astype("float32"),
    "chained": lambda a, b, i: b[a[i].argmax(-1)],
    "closed over": lambda a, b, i: jnp.asarray(LARGE)[i] + a[i] + b[i],
    "tied": lambda a, b, i: (a[i] + b[i]) @ b.T,
    "columns": lambda a, b, i: a[i].sum() + b[:, i % 4],
    "fixed ids": lambda a, b, i: a[i] + b[jnp.array([3, 1, 4])],
}
for name, function in FUNCTIONS.items():
    root = tf.Module()
    root.a, root.b = tf.Variable(A, name="a"), tf.Variable(B, name="b")
    signatures = {}
    for key, batch in (("serving_default", None), ("fixed", 2)):
        shapes = [None, None, None if batch else "n, 3"]
        converted = jax2tf.convert(function, polymorphic_shapes=shapes, with_gradient=not batch,
                                   native_serialization_platforms=["cpu", "cuda"][: batch or 1])
        serve = tf.function(lambda ids: converted(root.a, root.b, ids), autograph=False,
                            jit_compile=bool(batch))
        signatures[key] = serve.get_concrete_function(tf.TensorSpec([batch, 3], tf.int32))
    tf.saved_model.save(root, f"{sys.argv[1]}/{name}/1", signatures)
"""
IDS = [[0, 49, 7], [-1, 50, -(2**31)]]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    pytest.importorskip("jaxlib")
    folder = tmp_path_factory.mktemp("jax")
    done = subprocess.run([sys.executable, "-c", EXPORTS, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


def versions_of_modules(path):
    graph = models.meta_graph(path).graph_def
    nodes = (node for function in graph.library.function for node in function.node_def)
    return {n.attr["module"].s.partition(b"\0")[0] for n in nodes if n.op == "XlaCallModule"}


@pytest.mark.parametrize(
    ("name", "moved", "trips", "reason"),
    [
        ("filled", 2, 1, ""),
        ("clipped", 2, 1, ""),
        ("shared and pooled", 2, 1, ""),
        ("converted", 2, 1, ""),
        ("chained", 2, 2, ""),
        ("closed over", 3, 1, ""),
        ("tied", 1, 1, "reads it whole"),
        ("columns", 1, 1, "reads more than whole rows"),
        ("fixed ids", 1, 1, ""),
    ],
)
def test_gathers_leave_the_module(exports, convert, unverified, name, moved, trips, reason):
    original = exports / name / "1"
    report = convert(original, layout=("keys", "packed")[len(name) % 2])
    assert sum(table.moves for table in report.tables) == moved and not report.notices
    assert not reason or reason in verdicts(report)["b"]
    assert set(graphedit.inspect(original).round_trips.values()) == {trips}
    assert versions_of_modules(report.path) == versions_of_modules(original)
    requests = {"ids": IDS * 2}, {"ids": IDS[:1]}, {"signature": "fixed", "ids": IDS}
    assert_same(original, report.path, *requests, rtol=1e-6)


def test_without_the_extra_it_is_named(exports, convert, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n, *a: n != "jaxlib" and find(n, *a))
    with pytest.raises(graphedit.GraphEditError, match=r"Install graphedit\[jax\]"):
        convert(exports / "filled" / "1")

"""Each pattern on a small graph: what it matches, and why it refuses a near miss."""

import pytest
import tensorflow as tf
from support.graphs import attempt, ids, plan_of, sparse_ids, table, v1

from graphedit.graph.patterns import pooled, safe, wrap


def wrapped(by):
    given = ids()
    return tf.gather(table(rows=10), tf.where(given < 0, given + by, given))


def test_wrap():
    assert attempt(wrap.PATTERN, lambda: wrapped(by=10)).lookup.options == ("wrap",)
    assert "is not 10" in attempt(wrap.PATTERN, lambda: wrapped(by=9))


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("weighted", [False, True])
def test_pooled(combiner, weighted):
    def build():
        given = sparse_ids()
        weights = given.with_values(v1.placeholder(tf.float32, [None])) if weighted else None
        return tf.nn.embedding_lookup_sparse(table(), given, weights, combiner, max_norm=2.0)

    lookup, inputs = attempt(pooled.PATTERN, build)
    assert {"segments", combiner, "clip"} <= set(lookup.options) and lookup.max_norm == 2
    assert ("weighted" in lookup.options, len(inputs)) == (weighted, 2 + weighted)


def pooled_by_hand(change):
    unique, positions = tf.unique(ids())
    rows = tf.gather(table(), unique)
    if change == "other positions":
        positions = tf.unique(ids())[1]
    result = tf.sparse.segment_sum(rows * 2 if change == "scaled" else rows, positions, ids())
    return result + rows if change == "read twice" else result


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("scaled", "'mul' is Mul, where the pattern has KvLookup"),
        ("other positions", "the positions are of other ids"),
        ("read twice", "'add' also reads"),
    ],
)
def test_pooled_refusals(change, reason):
    assert reason in attempt(pooled.PATTERN, lambda: pooled_by_hand(change))


@pytest.mark.parametrize("default", [None, 3])
def test_safe(default):
    def build():
        return tf.nn.safe_embedding_lookup_sparse(table(), sparse_ids(), default_id=default)

    lookup, _ = attempt(safe.PATTERN, build)
    assert lookup.options == ("safe", "mean", *["zero_empty"] * (default is None))
    assert lookup.default_id == (default or 0)


def test_safe_refuses_a_plain_reshape():
    def build():
        return tf.reshape(tf.nn.embedding_lookup_sparse(table(), sparse_ids(), None), [-1])

    assert "where the pattern has ConcatV2" in attempt(safe.PATTERN, build)


@pytest.mark.parametrize("strategy", ["div", "mod"])
@pytest.mark.parametrize(("sizes", "tables"), [((4, 3, 3), [10]), ((3, 3, 4), [3, 3, 4])])
def test_only_evenly_dealt_parts_are_one_table(strategy, sizes, tables):
    def build():
        parts = [table(f"t/part_{i}", rows) for i, rows in enumerate(sizes)]
        return v1.nn.embedding_lookup(parts, ids(), strategy)

    found = plan_of(build).tables
    assert [t.rows for t in found] == tables
    assert len(found) > 1 or found[0].partition == strategy

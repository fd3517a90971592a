"""Graphs in which a table could needlessly stay, linger on disk or cost a round trip."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import models
from support.models import IDS, ITEMS, USERS, Eager, Session, assert_same, v1, values, verdicts
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.framework.function import Defun

import graphedit

REQUESTS = [{"ids": [3, 1, 3, 49]}, {"ids": [2]}]


def test_an_ignored_result_keeps_no_table(convert, tmp_path):
    root = models.module(table=ITEMS)
    penalty = tf.function(lambda: tf.nn.l2_loss(root.table))
    root.both = tf.function(
        lambda ids: (tf.gather(root.table, ids), penalty()), input_signature=[IDS]
    )
    original = models.save(tmp_path / "1", root, lambda ids: root.both(ids)[0])
    path = convert(original).path
    assert_same(original, path, *REQUESTS)
    loaded = tf.saved_model.load(path)
    with pytest.raises(tf.errors.InvalidArgumentError, match="needs all of table table"):
        loaded.both([1])


def test_a_result_that_one_signature_reads_keeps_the_table(convert, tmp_path):
    root = models.module(stays=ITEMS, goes=USERS)
    both = tf.function(lambda ids: (tf.gather(root.stays, ids), tf.nn.l2_loss(root.stays)))
    loss = tf.function(lambda ids: both(ids)[1]).get_concrete_function(IDS)
    original = models.save(
        tmp_path / "1", root, lambda ids: [both(ids)[0], tf.gather(root.goes, ids)], loss=loss
    )
    report = convert(original)
    assert [table.moves for table in report.tables] == [True, False]
    assert_same(original, report.path, *REQUESTS, {"signature": "loss", "ids": [1]})


@pytest.mark.parametrize("ignored", [False, True])
def test_a_function_that_is_called_as_an_op_can_be_copied(convert, tmp_path, ignored):
    def build():
        a, b = (v1.Variable(ITEMS + i, name=name) for i, name in enumerate("ab"))

        @Defun(tf.float32, tf.int64)
        def inner(table, ids):
            return tf.gather(table, ids), tf.reduce_sum(table if ignored else ids)

        @Defun(tf.float32, tf.float32, tf.int64)
        def outer(first, second, ids):
            return tf.cond(ids[0] > 2, lambda: 1.0, lambda: 2.0) * (
                inner(first, ids)[0] + inner(second, ids)[0]
            )

        ids = v1.placeholder(tf.int64, [None])
        return {"serving_default": ({"ids": ids}, {"rows": outer(a, b, ids)})}

    original = models.flat(tmp_path / "1", build)
    assert_same(original, convert(original).path, *REQUESTS, loaders=[Session])


def towers(path, counts):
    entries = tf.lookup.KeyValueTensorInitializer(np.arange(50), np.arange(50)[::-1])
    root = models.module(a=ITEMS, b=ITEMS + 1, vocabulary=tf.lookup.StaticHashTable(entries, 0))
    root.calls = tf.Variable(0, dtype=tf.int64)

    @tf.function(autograph=False)
    def tower(table, ids):
        rows = tf.gather(table, root.vocabulary.lookup(ids))
        tf.debugging.assert_less(ids, tf.constant(50, tf.int64), "too large")
        return rows, root.calls.assign_add(1) if counts else ids

    return models.save(path, root, lambda ids: [*tower(root.a, ids), *tower(root.b, ids % 50)])


def test_calls_that_share_a_vocabulary_share_a_round_trip(convert, tmp_path):
    original = towers(tmp_path / "1", counts=False)
    assert graphedit.inspect(original).round_trips == {"serving_default": 1}
    path = convert(original, test_data_path={"ids": np.array([1])}).path
    assert_same(original, path, *REQUESTS)
    for loader in (Session, Eager):
        with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
            loader(path)(ids=[50])


def test_calls_that_write_keep_their_order(convert, tmp_path):
    original = towers(tmp_path / "1", counts=True)
    assert_same(original, convert(original, test_data_path={"ids": np.array([1])}).path, *REQUESTS)


@pytest.mark.parametrize(
    "read",
    [
        lambda table, ids: table[0] + table[-1, :],
        lambda table, ids: table[ids[0]] + table[-ids[0]],
        lambda table, ids: tf.gather(tf.ensure_shape(table, [50, 4]), ids),
        lambda table, ids: tf.gather(tf.guarantee_const(tf.identity(table)), ids),
    ],
)
def test_other_ways_to_read_rows(convert, tmp_path, read):
    root = models.module(table=ITEMS, biases=ITEMS + 1)
    original = models.save(
        tmp_path / "1",
        root,
        lambda ids: tf.gather(root.table, ids) + read(root.table, ids) + root.biases[1],
    )
    report = convert(original)
    assert verdicts(report) == {"table": "moves"}
    assert_same(original, report.path, *REQUESTS)


@pytest.mark.parametrize("index", [np.s_[:, 0], np.s_[0, 1:], np.s_[0, ::-1], np.s_[..., 0]])
def test_a_slice_that_is_no_whole_row_keeps_the_table(tmp_path, index):
    root = models.module(table=ITEMS)
    original = models.save(
        tmp_path / "1", root, lambda ids: [tf.gather(root.table, ids), root.table[index]]
    )
    assert "StridedSlice" in verdicts(graphedit.inspect(original))["table"]


def test_a_slice_of_one_part_splits_a_partitioned_table(convert, tmp_path):
    def build():
        parts, ids = models.partitioned("table", ITEMS, 2), v1.placeholder(tf.int64, [None])
        rows = v1.nn.embedding_lookup(parts, ids) + parts[1][3]
        return {"serving_default": ({"ids": ids}, {"rows": rows})}

    original = models.flat(tmp_path / "1", build)
    report = convert(original)
    assert [table.moves for table in report.tables] == [True, True]
    assert_same(original, report.path, *REQUESTS)


def stored_shapes(path):
    stored = tf.train.list_variables(f"{path}/variables/variables")
    return sorted(shape for _, shape in stored if shape and all(shape))


def test_factored_slots_leave_with_their_table(convert, tmp_path):
    layers = [keras.layers.Embedding(300, 8), keras.layers.Dense(2, use_bias=False)]
    model = keras.Sequential([keras.Input((), dtype="int64"), *layers])
    optimizer = keras.optimizers.Adafactor()
    optimizer.build(model.weights)
    root = models.module(
        weights=[w.value for w in model.weights], optimizer=[w.value for w in optimizer.variables]
    )
    original = models.save(tmp_path / "1", root, lambda ids: model(ids))
    assert [300] in stored_shapes(original)
    path = convert(original).path
    assert stored_shapes(path) == [[2], [8], [8], [8, 2], [8, 2]]
    assert_same(original, path, *REQUESTS)


def test_the_slots_of_shards_leave_with_their_table(convert, tmp_path):
    def shards(stem, rows):
        return [tf.Variable(values(rows, 4, seed=i), name=f"{stem}/part_{i}") for i in range(2)]

    table = ShardedVariable(shards("users/embeddings", 25), name="users/ShardedVariable")
    slots = [*shards("Adam/m/users/embeddings", 25), *shards("Adam/m/users_1/embeddings", 7)]
    other = ShardedVariable(shards("users_1/embeddings", 7), name="users_1/ShardedVariable")
    root = models.module(table=table, other=other, optimizer=slots)
    # Only a function that is traced while saving reads the shards as one variable.
    root.serve = tf.function(lambda ids: tf.nn.embedding_lookup(table, ids), input_signature=[IDS])
    tf.saved_model.save(root, str(original := tmp_path / "1"), root.serve)
    report = convert(original)
    assert verdicts(report) == {"users": "moves"}
    assert stored_shapes(report.path) == [[7, 4], [7, 4], [14, 4]]
    assert_same(original, report.path, *REQUESTS)

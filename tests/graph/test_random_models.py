"""Models composed at random answer exactly as before, and what can move does."""

import random

import numpy as np
import pytest
import tensorflow as tf
from support import models

ROWS, WIDTH = 23, 3


class Composer:
    """Each piece maps a vector of ids to one row of float32 sums."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        dtypes = [np.float32, np.float32, np.float16, np.float64, np.int8]
        tables = {
            f"t{i}": (models.values(ROWS, WIDTH, seed=i) * 9).astype(self.random.choice(dtypes))
            for i in range(4)
        }
        self.root, self.names = models.module(**tables), list(tables)
        self.shared = tf.function(lambda table, ids: self.total(tf.gather(table, ids)))
        self.looked_up, self.read_whole = set(), set()

    @staticmethod
    def total(rows):
        return tf.reduce_sum(tf.reshape(tf.cast(rows, tf.float32), [-1, WIDTH]), 0)

    def lookup(self):
        name = self.random.choice(self.names)
        table, total = getattr(self.root, name), self.total
        self.looked_up.add(name)
        if self.random.random() < 0.08:
            self.read_whole.add(name)
            return lambda ids: total(tf.gather(table, ids)) + total(table)
        return self.random.choice(
            [
                lambda ids: total(tf.gather(table, ids)),
                lambda ids: total(tf.gather(table, ids[0])),
                lambda ids: total(tf.gather(table, tf.cast(tf.stack([ids, ids]), tf.int32))),
                lambda ids: total(tf.gather(tf.cast(table, tf.float64), ids)),
                lambda ids: total(
                    tf.nn.embedding_lookup(table, ids % tf.shape(table, tf.int64)[0])
                ),
                lambda ids: total(table.gather_nd(ids[:, None])),
                lambda ids: self.shared(table, ids),
                lambda ids: total(tf.gather(tf.abs(tf.cast(table, tf.float32)) * 2, ids)),
                lambda ids: total(tf.gather(tf.concat([table[:1] * 0, table[1:]], 0), ids)),
            ]
        )

    def piece(self, depth):
        if not depth or self.random.random() < 0.15:
            return self.lookup()
        a, b = self.piece(depth - 1), self.piece(depth - 1)

        def loop(ids):
            def step(i, total):
                return i + 1, total + a((ids + i) % ROWS)

            return tf.while_loop(lambda i, _: i < ids[0] % 3, step, (ids[0] * 0, b(ids)))[1]

        return self.random.choice(
            [
                lambda ids: a(ids) - b(ids),
                tf.function(lambda ids: a(ids) - b(ids), autograph=False),
                lambda ids: a((ids + tf.argmax(b(ids))) % ROWS),
                lambda ids: tf.cond(ids[-1] % 2 > 0, lambda: a(ids), lambda: b(ids)),
                lambda ids: tf.switch_case(
                    tf.cast(ids[0] % 2, tf.int32), [lambda: a(ids), lambda: b(ids)]
                ),
                loop,
            ]
        )


@pytest.mark.parametrize("seed", range(20))
def test_no_output_differs(convert, tmp_path, seed):
    composer = Composer(seed)
    first, second = composer.piece(3), composer.piece(1)
    other = tf.function(lambda ids: second(ids), autograph=False).get_concrete_function(models.IDS)
    composer.root.always = tf.Variable(models.ITEMS, name="always")
    original = models.save(
        tmp_path / "1",
        composer.root,
        lambda ids: [first(ids), tf.gather(composer.root.always, ids)],
        other=other,
    )
    report = convert(original, layout=("keys", "packed")[seed % 2])
    moved = {table.name for table in report.tables if table.moves}
    assert moved == {"always", *composer.looked_up - composer.read_whole}
    generator = np.random.default_rng(seed)
    requests = [
        {"signature": name, "ids": generator.integers(0, ROWS, size)}
        for name in ("serving_default", "other")
        for size in (1, 2, 3, 4, 5, 6)
    ]
    models.assert_same(original, report.path, *requests)

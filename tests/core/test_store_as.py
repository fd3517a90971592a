import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from support import models
from support.models import Session, values

import graphedit

TABLE = values(200, 32)


@pytest.mark.parametrize(("name", "size"), [("float16", 64), ("bfloat16", 64), ("int8", 36)])
def test_rows_shrink_and_the_change_is_measured(convert, store, tmp_path, name, size):
    original = models.lookups(tmp_path / "1", t=TABLE)
    report = convert(original, store_as=name, test_data_path={"t": np.arange(200)})
    assert store.strlen("1_0_5") == size and report.redis_bytes_saved > 0
    gaps = np.abs(Session(report.path)(t=np.arange(200))["t"] - TABLE)
    assert report.verification.outputs[0].largest_difference == pytest.approx(gaps.max())
    assert "within atol" in report.verification.verdict
    assert (gaps <= np.abs(TABLE).max(1, keepdims=True) / 253).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.usefixtures("layouts")
def test_every_16_bit_value_comes_back_exactly(convert, tmp_path, dtype):
    table = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32).reshape(-1, 64)
    path = convert(models.lookups(tmp_path / "1", t=table), store_as=np.dtype(dtype).name).path
    models.assert_serves(path, t=table)


@pytest.mark.parametrize(
    ("name", "value"), [("float16", 7e4), ("bfloat16", 3.4e38), ("int8", np.nan)]
)
def test_a_value_that_the_format_cannot_hold_is_refused(convert, store, tmp_path, name, value):
    table = TABLE.copy()
    table[150, 3] = value
    with pytest.raises(
        graphedit.GraphEditError, match=f"row 150 of table 't' .* {name} cannot hold"
    ):
        convert(models.lookups(tmp_path / "1", t=table), store_as=name)
    assert not store.dbsize()


def test_a_change_beyond_the_tolerance_fails(convert, tmp_path):
    root = models.module(t=TABLE)
    original = models.save(tmp_path / "1", root, lambda ids: tf.sin(tf.gather(root.t, ids) * 100))
    with pytest.raises(graphedit.VerificationError):
        convert(original, store_as="int8", test_data_path={"ids": [1]})


@pytest.mark.parametrize("given", [{"atol": 0, "rtol": 0}, {"atol": 1e-5}, {"rtol": 1e-4}])
def test_the_tolerance_can_be_tightened(convert, tmp_path, given):
    original = models.lookups(tmp_path / "1", t=TABLE / 100)
    with pytest.raises(graphedit.VerificationError):
        convert(original, store_as="int8", test_data_path={"t": [1, 2]}, **given)
    assert convert(original, store_as="int8", test_data_path={"t": [1, 2]}, atol=1e-3)


@pytest.mark.parametrize("squashed", [False, True])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize("name", ["float16", "bfloat16", "int8"])
def test_rounding_passes_and_a_wrong_row_fails_at_any_scale(
    convert, store, tmp_path, name, scale, squashed
):
    root, rows = models.module(t=TABLE * np.float32(scale)), {"ids": np.arange(50)}
    finish = (lambda x: tf.sigmoid(x / (1000 * scale))) if squashed else tf.identity
    original = models.save(tmp_path / "1", root, lambda ids: finish(tf.gather(root.t, ids)))
    report = convert(original, store_as=name, test_data_path=rows)
    assert squashed or report.verification.atol < scale / 4
    store.set("1_0_7", bytes(store.strlen("1_0_7")))
    verdict = graphedit.verify(original, report.path, rows)
    assert not verdict.passed and ("1_0_7" if squashed else "differs") in verdict.verdict


@pytest.mark.usefixtures("layouts")
def test_a_delta_of_smaller_rows(convert, server, tmp_path):
    convert(models.lookups(tmp_path / "1", t=TABLE), store_as="int8")
    second = models.lookups(tmp_path / "2", t=models.changed(TABLE, 3, 150))
    report = convert(second, store_as="int8", base_version=1, test_data_path={"t": np.arange(200)})
    assert report.verification.passed and graphedit.versions(server.url)[1].bytes == 2 * 36

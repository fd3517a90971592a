"""Files as users save them give the clean file's rows, or a message that names the cause."""

import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from graphedit.core.errors import GraphEditError
from graphedit.core.inputs import FeatureSpec, InputSpec, SignatureSpec
from graphedit.core.options import SampleOptions
from graphedit.data.choose import allocate
from graphedit.data.sample import make_sample

BIG = 2**63 - 1
SPEC = SignatureSpec(
    "serving_default",
    (
        InputSpec("code", "string", (None,)),
        InputSpec("price", "float32", (None, 1)),
        InputSpec("seen", "int32", (None, 2)),
        InputSpec("user_id", "int64", (None,)),
    ),
)
COLUMNS = {
    "user_id": [BIG, 5],
    "code": ["007", "é, x"],
    "price": [1.5, -2],
    "seen": [[1, 2], [3, 4]],
}
FEEDS = {**COLUMNS, "code": [b"007", "é, x".encode()], "price": [[1.5], [-2]]}
CSV = f'user_id,code,price,seen\n{BIG},007,1.5,"[1, 2]"\n5,"é, x",-2,"[3,4]"\n'
JSONL = "".join(json.dumps({n: c[i] for n, c in COLUMNS.items()}) + "\n" for i in range(2))


def sample(data, spec=SPEC, **options):
    return make_sample(SampleOptions(data, **options), {spec.name: spec}, "", 10, print)


def feeds(data, spec=SPEC, **options):
    requests = sample(data, spec, **options).requests
    return {n: [row for r in requests for row in r.feeds[n].tolist()] for n in requests[0].feeds}


@pytest.fixture
def file(tmp_path):
    def write(content, name="rows"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.rstrip(),
        CSV.replace("\n", "\n\n") + ",,,\n",
        "Export of May, by team\n\n" + CSV,
        CSV.replace("user_id,code", '"User ID", CODE '),
        f";seen;price;code;user_id;more\n0;[1,2];1,5;007;{BIG};x\n1;[3,4];-2;é, x;5.0;y\n",
        f"user_id\tcode\tprice\tseen\n{BIG}\t007\t1.5\t[1,2]\n5\té, x\t-2\t[3,4]\n",
        gzip.compress(CSV.encode(), mtime=0),
        JSONL,
        "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
        JSONL.replace(str(BIG), f'"{BIG}"').replace("user_id", "USER_ID", 1),
        gzip.compress(JSONL.encode(), mtime=0),
    ],
    ids=lambda content: ascii(content[:20]),
)
def test_text_files(file, content):
    assert feeds(file(content)) == FEEDS


def test_parquet_globs_and_data_in_memory(file, tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "table")
    for number, line in enumerate(JSONL.splitlines()):
        file(line, f"part-{number}")
    arrays = {name: np.array(column) for name, column in COLUMNS.items()}
    for data in (
        tmp_path / "table",
        tmp_path / "part-*",
        pa.table(COLUMNS),
        pd.DataFrame(COLUMNS),
        arrays,
    ):
        assert feeds(data) == FEEDS


def test_the_name_decides_where_the_first_line_cannot(file):
    assert feeds(file("[Export]\n" + CSV, "rows.csv")) == FEEDS
    with pytest.raises(GraphEditError, match="line 1 is not valid JSON"):
        sample(file("// Export\n" + JSONL, "rows.jsonl"))


def test_input_map(file):
    assert feeds(file(CSV.replace("user_id", "who")), input_map={"user_id": "who"}) == FEEDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("\n5,", "\n\n5.5,"), "line 4, column 'user_id': '5.5' is not a whole number"),
        (CSV.replace("\n5,", "\n9.2E+18,"), "line 3, column 'user_id'"),
        (CSV.replace("\n5,", "\n0x10,"), "line 3, column 'user_id'"),
        (CSV.replace("\n5,", f"\n{BIG + 1},"), "does not fit int64"),
        (CSV.replace("1.5", ""), "line 2, column 'price': an empty value"),
        (CSV.replace("1.5", "1e99"), "does not fit float32"),
        (CSV.replace("[3,4]", "[3,4,5]"), r"line 3, column 'seen': .* takes shape \[2\]"),
        (CSV.replace('"é, x"', "é, x"), "line 3 has 5 fields"),
        (CSV.replace("price", "cost"), "no column for 'price'.* It has 'user_id', 'code', 'cost'"),
        (CSV.replace("seen", "price"), "more than one column could be 'price'"),
        (CSV[:-3], "line 3 is not valid CSV"),
        (CSV.encode("utf-16"), "not UTF-8"),
        (CSV.encode("latin-1"), "not UTF-8"),
        (gzip.compress(CSV.encode(), mtime=0)[:-9], "cut short"),
        (JSONL[:-5], "line 2 is not valid JSON"),
        (JSONL.replace('"007"', "null"), "line 1, column 'code': an empty value"),
        ("", "has no rows"),
        (CSV.splitlines()[0], "has no rows"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_a_bad_file_is_named_with_its_place(file, content, message):
    with pytest.raises(GraphEditError, match=message):
        sample(file(content))


def test_an_id_that_went_through_a_float_is_refused():
    with pytest.raises(GraphEditError, match="has lost digits"):
        sample(pd.DataFrame({**COLUMNS, "user_id": [2.0**60, 5.0]}))


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.integers(-BIG - 1, BIG), st.text(st.characters(codec="utf-8", min_codepoint=1))
        ),
        min_size=1,
    )
)
def test_any_id_and_text_survive_every_format(tmp_path_factory, rows):
    frame, path = (
        pd.DataFrame(rows, columns=["user_id", "code"]),
        tmp_path_factory.mktemp("f") / "r",
    )
    spec = SignatureSpec("s", (SPEC.inputs[0], SPEC.inputs[3]))
    want = {"user_id": [row[0] for row in rows], "code": [row[1].encode() for row in rows]}
    frame.to_csv(path, lineterminator="\r\n")
    assert feeds(path, spec) == want
    frame.to_json(path, orient="records", lines=True)
    assert feeds(path, spec) == want
    frame.to_parquet(path)
    assert feeds(path, spec) == want


ONE_STRING = (InputSpec("inputs", "string", (None,)),)
FEATURES = (FeatureSpec("code", "string", 1, True), FeatureSpec("seen", "int64", None, False))


def test_labelled_lines_lose_only_their_label(file):
    rows = file(b"\xef\xbb\xbf1\x02a\x02\xff,b\r\n\n0\x02\x02\n")
    assert feeds(rows, SignatureSpec("s", ONE_STRING)) == {"inputs": [b"a\x02\xff,b", b"\x02"]}


def test_examples_are_built_with_the_parsers_types_and_read_back(file, tmp_path):
    spec = SignatureSpec("s", ONE_STRING, FEATURES)
    records = feeds(file(CSV), spec)["inputs"]
    first = tf.train.Example.FromString(records[0]).features.feature
    assert (first["code"].bytes_list.value, first["seen"].int64_list.value) == ([b"007"], [1, 2])
    with tf.io.TFRecordWriter(str(path := tmp_path / "records"), "GZIP") as writer:
        for record in records:
            writer.write(record)
    assert feeds(path, spec) == {"inputs": records}
    assert feeds(path, SignatureSpec("s", SPEC.inputs[::2])) == {
        n: FEEDS[n] for n in ("code", "seen")
    }


def test_stratifying_reaches_a_rare_group_and_repeats_by_seed():
    data = {"user_id": np.arange(10_000), "country": ["big"] * 9_997 + ["rare"] * 3}
    spec, options = (
        SignatureSpec("s", SPEC.inputs[3:]),
        {"stratify_by": ["country"], "test_rows": 10},
    )
    assert feeds(data, spec, test_rows=10) == {"user_id": list(range(10))}
    assert sample(data, spec, **options).groups == {"country=big": 7, "country=rare": 3}
    draws = [feeds(data, spec, seed=seed, **options) for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    with pytest.raises(GraphEditError, match="more than 1,000 groups"):
        sample(data, spec, stratify_by=["user_id"])


@pytest.mark.parametrize(
    ("weighting", "small"), [("uniform", 55), ("count", 1), ("sqrt", 10), ("log", 37)]
)
def test_group_weightings(weighting, small):
    assert allocate({"a": 100, "b": 10_000}, 110, weighting) == {"a": small, "b": 110 - small}


WORD = SignatureSpec("s", (InputSpec("word", "string", (None,)),), parses_records=False)
WORDS = SignatureSpec("s", (InputSpec("word", "string", (None, None)),))


def test_a_row_that_repeats_the_inputs_name_is_no_header(file):
    rows = file(pd.DataFrame({"word": ["a", "word", "b"]}).to_csv())
    assert feeds(rows, WORD) == {"word": [b"a", b"word", b"b"]}


def test_lists_of_strings_as_pandas_and_numpy_write_them(file):
    rows = file(pd.DataFrame({"word": [["a", "it's"], "[CLS]"]}).to_csv())
    assert feeds(rows, WORDS) == {"word": [[b"a", b"it's"], [b"[CLS]"]]}
    for cell in (np.array(["a", "b"]), "[" * 600 + "]" * 600):
        with pytest.raises(GraphEditError, match="line 2, column 'word'"):
            sample(file(pd.DataFrame({"word": [cell]}).to_csv()), WORDS)


def test_records_are_matched_by_their_features(tmp_path):
    example = tf.train.Example()
    example.features.feature["token"].bytes_list.value.append(b"a")
    with tf.io.TFRecordWriter(str(path := tmp_path / "records")) as writer:
        writer.write(example.SerializeToString())
    parsing = SignatureSpec("s", ONE_STRING, (FeatureSpec("word", "string", 1, False),))
    for spec in (WORD, parsing):
        with pytest.raises(GraphEditError, match="no column for 'word'"):
            sample(path, spec)
    (record,) = feeds(path, parsing, input_map={"word": "token"})["inputs"]
    assert tf.train.Example.FromString(record).features.feature["word"].bytes_list.value == [b"a"]


def test_a_pandas_gap_leaves_an_optional_feature_out():
    features = FeatureSpec("age", "int64", 1, False), FeatureSpec("price", "float32", 1, False)
    data = pd.DataFrame({"age": [3, None], "price": [None, 1.5]})
    records = feeds(data, SignatureSpec("s", ONE_STRING, features))["inputs"]
    assert [list(tf.train.Example.FromString(r).features.feature) for r in records] == [
        ["age"],
        ["price"],
    ]


def test_spark_folders_long_cells_and_stray_quotes(file, tmp_path):
    file("word,more\na," + "x" * 200_000, "part-0")
    file(b"crc\0\xff", ".part-0.crc")
    assert feeds(tmp_path / "*", WORD) == {"word": [b"a"]}
    with pytest.raises(GraphEditError, match="line 2 opens a quote"):
        sample(file('n\tword\n1\t"best\n2\ttv 55"\n'), WORD)
    with pytest.raises(GraphEditError, match="'word' is a single value"):
        sample({"word": "cat"}, WORD)

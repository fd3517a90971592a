"""Servers are upgraded after pipelines, so the first release's op must serve what we write."""

import os

import pytest
from support import ROOT, forks, models
from support.models import ITEMS, USERS

import graphedit

RELEASED = ROOT / "build" / "released" / "libgraphedit.so"


def _ask(path, inputs):
    graphedit.load_op_library(RELEASED)
    try:
        return [loader(path)(**inputs) for loader in (models.Session, models.Eager)]
    except models.tf.errors.OpError as error:
        return error.message


@pytest.fixture
def released():
    if not RELEASED.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make test` builds the released op")
    return lambda path, **inputs: forks.Fork(_ask, path, inputs).result()


def test_it_serves_a_default_conversion_and_a_delta(simple, convert, servers, released, tmp_path):
    users = USERS.copy()
    users[3] += 1
    second = models.lookups(tmp_path / "2", users=users, items=ITEMS)
    for original, base, table in ((simple, None, USERS), (second, 1, users)):
        path = convert(original, servers[0].url, base_version=base).path
        for answer in released(path, users=list(range(300)), items=[1]):
            assert answer["users"].tolist() == table.tolist()


def test_it_refuses_a_packed_model_at_load(simple, convert, released):
    path = convert(simple, layout="packed").path
    assert "the model has format 2" in released(path, users=[1], items=[1])

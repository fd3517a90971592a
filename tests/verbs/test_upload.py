"""Converting without Redis, and writing or checking the rows later."""

import pytest
from support import models
from support.models import ITEMS, USERS, assert_serves, changed
from support.stores import row_keys, snapshot

import graphedit


def test_convert_without_redis_then_upload(layouts, simple, convert, server):
    server.stop()
    report = convert(simple, skip_upload=True)
    assert "unverified" in report.verification.verdict and not report.uploaded
    server.start()
    assert graphedit.upload(simple, report.path).keys_written == layouts
    assert_serves(report.path)


def test_check_reports_and_upload_restores(simple, convert, store, cli):
    words = "upload", "--saved_model_dir", simple, "--converted_dir", (path := convert(simple).path)
    assert cli(*words, "--check")[0] == 0
    store.delete("1_1_5", "1_1_6")
    store.set("1_0_49", bytes(16))
    before = snapshot(store)
    status, out, _ = cli(*words, "--check")
    assert status == 3 and snapshot(store) == before
    assert [line.split() for line in out.splitlines()[1:3]] == [
        ["items", "50", "0", "1", "1_0_49"],
        ["users", "300", "2", "0", "1_1_5", "1_1_6"],
    ]
    assert "3 keys written" in cli(*words)[1]
    assert_serves(path)


@pytest.mark.usefixtures("layouts")
def test_a_delta_is_restored_after_its_base_and_only_from_its_original(
    simple, convert, store, tmp_path
):
    tables = {"users": changed(USERS, 4), "items": ITEMS}
    second = models.lookups(tmp_path / "2", **tables)
    base, delta = convert(simple).path, convert(second, base_version=1).path
    store.flushall()
    with pytest.raises(graphedit.GraphEditError, match="its tables hold other values"):
        graphedit.upload(second, base)
    assert not store.dbsize()
    graphedit.upload(simple, base)
    assert graphedit.upload(second, delta).keys_written == 1
    assert graphedit.upload(second, delta, check=True).passed
    assert_serves(delta, **tables)


@pytest.mark.parametrize("by_converting", [False, True])
def test_the_base_rows_that_a_delta_reads_are_restored(
    simple, convert, store, tmp_path, by_converting
):
    tables = {"users": changed(USERS, 4), "items": ITEMS}
    second = models.lookups(tmp_path / "2", **tables)
    base, delta = convert(simple).path, convert(second, base_version=1).path
    store.delete("1_1_77")
    report = convert(second, base_version=1) if by_converting else graphedit.upload(second, delta)
    assert report.keys_written == 1
    assert_serves(delta, **tables)
    assert_serves(base)


@pytest.mark.parametrize(
    "lost", [["1:manifest"], ["1:manifest", "1:digest"], ["1:manifest", "graphedit:versions"]]
)
def test_a_version_that_lost_its_manifest_is_restored(
    layout, layouts, simple, convert, server, store, tmp_path, lost
):
    path = convert(simple).path
    store.delete(row_keys([server], "1")[5][1], *lost)
    other = models.lookups(tmp_path / "other" / "1", users=changed(USERS, 299), items=ITEMS)
    if layout == "keys" or "1:digest" not in lost:  # Another model's blocks could do no harm.
        with pytest.raises(graphedit.GraphEditError, match="never overwritten"):
            graphedit.convert(other, tmp_path / "elsewhere", server.url)
    graphedit.upload(simple, path)
    assert_serves(path)
    assert graphedit.drop(server.url, keep_last=0, yes=True).keys_deleted == layouts


def test_restoring_keeps_the_versions_order(simple, convert, server, store):
    paths = [convert(simple, model_version=version).path for version in "ba"]
    store.flushall()
    for path in reversed(paths):
        graphedit.upload(simple, path)
    assert [version.version for version in graphedit.versions(server.url)] == ["b", "a"]

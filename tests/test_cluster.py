"""Three primaries with replicas."""

import contextlib
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import models
import pytest
import redis
from models import Session, assert_serves
from test_serving_faults import error_of

import graphedit
from tools.cluster import cluster, wait_until


@pytest.fixture
def nodes(real_redis):
    with cluster() as started:
        yield started


def client(node):
    return redis.Redis("127.0.0.1", node.port)


def node_id(node):
    return client(node).execute_command("CLUSTER", "MYID").decode()


@contextlib.contextmanager
def traffic(served):
    """Asks for every row again and again. Any failure is raised at the end."""
    stop = threading.Event()

    def ask():
        assert_serves(served)
        while not stop.is_set():
            assert_serves(served)

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(ask)
        try:
            yield
        finally:
            stop.set()
        asking.result()


def test_any_node_leads_to_all_and_they_are_asked_at_once(simple, convert, nodes):
    path = convert(simple, nodes[1].url, time_out=30_000).path
    assert all(client(node).dbsize() > 50 for node in nodes)
    assert_serves(served := Session(path))
    for frozen in nodes:  # Whichever node is slow, the others have been asked already.
        others = [client(node) for node in nodes if node is not frozen]
        for other in others:
            other.config_resetstat()
        frozen.process.send_signal(signal.SIGSTOP)
        with traffic(served):
            wait_until(lambda c=others: all(o.info()["keyspace_hits"] > 50 for o in c), seconds=10)
            frozen.process.send_signal(signal.SIGCONT)

    assert graphedit.upload(simple, path, nodes[0].url, check=True).passed
    assert graphedit.drop(nodes[2].url, model_version=1, yes=True).keys_deleted == 350
    assert sum(client(node).dbsize() for node in nodes) == 0


def test_a_slot_in_mid_migration_is_followed(simple, convert, nodes):
    """A hash tag puts every key in that one slot."""
    path = convert(simple, nodes[0].url, key_prefix="{b}").path
    source, target = client(nodes[0]), client(nodes[1])
    slot, served = redis.crc.key_slot(b"b"), Session(path)
    target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", node_id(nodes[0]))
    source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", node_id(nodes[1]))
    source.migrate("127.0.0.1", nodes[1].port, sorted(source.keys("{b}*"))[::2], 0, 5000)
    assert_serves(served)
    assert_serves(Session(path))
    assert_serves(convert(simple, nodes[2].url, key_prefix="{b}", model_version=2).path)


def test_no_request_or_upload_fails_during_a_reshard(simple, convert, nodes, tmp_path):
    served = Session(convert(simple, nodes[0].url, time_out=10_000).path)
    original = models.lookups(tmp_path / "2", table=(table := models.values(40_000, 4)))
    command = (
        f"redis-cli --cluster reshard {nodes[0].url} --cluster-from {node_id(nodes[0])} "
        f"--cluster-to {node_id(nodes[1])} --cluster-slots 3000 --cluster-yes"
    )
    before = len(client(nodes[0]).keys("1_*"))
    with traffic(served), subprocess.Popen(command.split(), stdout=subprocess.DEVNULL) as reshard:
        path = convert(original, nodes[0].url, time_out=10_000, max_upload_mb_per_s=2).path
    assert reshard.returncode == 0 and len(client(nodes[0]).keys("1_*")) < before
    assert_serves(path, table=table)


@pytest.mark.parametrize("prefix", ["", "{b}"])  # With this hash tag, no redirect is ever seen.
def test_service_resumes_after_a_failover(simple, convert, real_redis, prefix):
    with cluster("--cluster-node-timeout", "1500", replicas=1) as nodes:
        served = Session(path := convert(simple, nodes[0].url, key_prefix=prefix).path)
        assert_serves(served)
        primary = client(nodes[0])
        offset = primary.info()["master_repl_offset"]
        wait_until(lambda: primary.info()["slave0"]["offset"] >= offset)
        for node in nodes[1:3]:  # A primary votes only for a replica that it knows as one.
            wait_until(
                lambda n=node: client(n).execute_command("CLUSTER", "REPLICAS", node_id(nodes[0]))
            )
        nodes[0].stop()  # The one node that the model was told about.

        def serves_everything():
            with contextlib.suppress(models.tf.errors.OpError):
                assert_serves(served)
                return True

        wait_until(serves_everything)
        assert not error_of(served)
        os.environ["GRAPHEDIT_REDIS_URL"] = nodes[1].url
        assert_serves(path)

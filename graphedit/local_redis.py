"""A private, throw-away Redis on loopback, for the demo, the examples and the benchmark."""

from __future__ import annotations

import contextlib
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator

from graphedit.errors import GraphEditError
from graphedit.progress import log

_START_SECONDS = 10


def free_port() -> int:
    """Low enough to leave room for a cluster bus, which listens 10000 higher."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            if (port := probe.getsockname()[1]) < 55000:
                return int(port)


@contextlib.contextmanager
def redis_server(*options: str) -> Iterator[str]:
    """Yields host:port. The server keeps nothing on disk, and ends with the block."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        with subprocess.Popen(
            [*command, "--dir", folder, *options], stdout=subprocess.DEVNULL
        ) as server:
            try:
                deadline = time.monotonic() + _START_SECONDS
                while not _listens(port):
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise GraphEditError(
                            f"redis-server did not start on port {port}. Try running it by hand"
                        )
                    time.sleep(0.02)
                yield f"127.0.0.1:{port}"
            finally:
                server.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def fake_server() -> Iterator[str]:
    from fakeredis import TcpFakeServer

    with TcpFakeServer(("127.0.0.1", 0)) as server:
        server.daemon_threads, server.block_on_close = True, False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def private_redis() -> contextlib.AbstractContextManager[str]:
    if shutil.which("redis-server"):
        return redis_server()
    log.info("there is no redis-server here, so fakeredis stands in for it")
    return fake_server()

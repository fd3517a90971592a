"""Writes rows as fast as Redis takes them, or as fast as the user allows."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from graphedit.progress import log
from graphedit.store.client import Client
from graphedit.tables import Chunk

# One connection's commands keep Redis busy while the other's are being encoded.
_CONNECTIONS = 2
_BURSTS_PER_SECOND = 20


def write_rows(
    client: Client,
    batches: Iterable[tuple[str, Chunk]],
    before_each: Callable[[], None],
    mb_per_second: float | None,
) -> int:
    """Returns the number of rows written. However it ends, no write is still on its way."""
    written = 0
    running: deque[Future[None]] = deque()
    pool = ThreadPoolExecutor(_CONNECTIONS)
    try:
        for prefix, chunk in _paced(batches, mb_per_second * 2**20) if mb_per_second else batches:
            if not len(chunk.ids):
                continue
            if len(running) == _CONNECTIONS:
                running.popleft().result()
            before_each()
            running.append(pool.submit(client.set_rows, prefix, chunk.ids, chunk.rows))
            written += len(chunk.ids)
        for write in running:
            write.result()
    except KeyboardInterrupt:
        log.info("stopping, once the writes on their way have ended")
        client.servers.stop_waiting()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
    return written


def _paced(
    batches: Iterable[tuple[str, Chunk]], bytes_per_second: float
) -> Iterator[tuple[str, Chunk]]:
    due = time.monotonic()
    for prefix, chunk in batches:
        on_wire = chunk.rows.shape[1] + len(prefix) + 20  # With the id and the framing.
        step = max(1, int(bytes_per_second / _BURSTS_PER_SECOND / on_wire))
        for start in range(0, len(chunk.ids), step):
            burst = chunk.take(slice(start, start + step))
            time.sleep(max(0, due - (now := time.monotonic())))
            due = max(due, now) + len(burst.ids) * on_wire / bytes_per_second
            yield prefix, burst

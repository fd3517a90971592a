"""Deletes a version: the digest first, so that serving stops cleanly, and the claim last."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from graphedit.progress import progress
from graphedit.store.client import Client
from graphedit.store.keys import REGISTRY_KEY
from graphedit.store.manifest import Manifest, read_manifest, update
from graphedit.tables import Ids

_KEYS_PER_STEP = 10_000


def remove_version(client: Client, manifest: Manifest) -> int:
    """`manifest` is in the state "dropping". Returns the number of rows deleted. Safe to repeat."""
    keys, deleted = manifest.keys, 0

    def still_ours() -> bool:
        """Another run may have finished the drop, and a third claimed the version again."""
        return update(client, manifest, lambda current: current) is not None

    if not still_ours():
        return 0
    client.call("UNLINK", keys.digest_key)
    with progress(f"dropping {keys.stem}", None) as advance:
        for table_id, ids in _row_ids(client, manifest):
            if not still_ours():
                return deleted
            deleted += (count := client.delete_rows(keys.row_prefix(table_id), ids))
            advance(count)
    update(client, manifest, lambda _: None)
    client.call("SREM", REGISTRY_KEY, keys.stem)
    if read_manifest(client, keys.stem):
        client.call("SADD", REGISTRY_KEY, keys.stem)
    return deleted


def _row_ids(client: Client, manifest: Manifest) -> Iterator[tuple[int, Ids]]:
    """Plain ranges need no SCAN, which proxies lack and which can miss keys during a reshard."""
    for table in manifest.tables:
        for start in range(0, 0 if table.hashed else table.shape[0], _KEYS_PER_STEP):
            yield table.id, np.arange(start, min(start + _KEYS_PER_STEP, table.shape[0]))
    hashed = {table.id for table in manifest.tables if table.hashed}
    for found in client.scan(manifest.keys.row_pattern()) if hashed else ():
        ids = defaultdict(list)
        for table_id, row_id in filter(None, map(manifest.keys.parse_row, found)):
            ids[table_id].append(row_id)
        yield from (
            (table_id, np.array(ids[table_id], np.int64)) for table_id in hashed & ids.keys()
        )

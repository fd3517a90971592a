"""Deletes a version: the digest first, so that serving stops cleanly, and the claim last."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from graphedit.errors import GraphEditError
from graphedit.progress import progress
from graphedit.store import digests
from graphedit.store.client import Client
from graphedit.store.fence import Fence
from graphedit.store.keys import REGISTRY_KEY
from graphedit.store.link import FullError
from graphedit.store.manifest import (
    DROPPING,
    ClaimLostError,
    Manifest,
    fence_for,
    read_manifest,
    update,
)

# A cluster pays a transaction for each slot in a step, so its steps are large.
_KEYS_PER_STEP, _KEYS_PER_SHARDED_STEP = 10_000, 500_000


def remove_version(client: Client, manifest: Manifest) -> tuple[int, bool]:
    """`manifest` is in the state "dropping". Safe to repeat.

    Returns the rows deleted, and False if another run finished the drop first.
    """
    fence, deleted = fence_for(client, manifest, dropping=True), 0
    try:
        digests.remove(fence, manifest.keys)
        with progress(f"dropping {manifest.keys.stem}", None) as advance:
            for count in _delete(fence, row_keys(client, manifest)):
                deleted += count
                advance(count)
    except ClaimLostError:
        return deleted, False
    update(client, manifest, lambda _: None)
    _unregister(client, manifest)
    return deleted, True


def remove_strays(client: Client, lost: Manifest, owner: Manifest) -> None:
    """Rows that landed after their claim was lost, and that its next owner would never drop."""
    tables = {table.id: table for table in owner.tables}

    def is_stray(key: bytes) -> bool:
        table_id, row = lost.keys.parse_row(key) or (-1, 0)
        table = tables.get(table_id)
        return not table or not (table.hashed or 0 <= row < table.shape[0])

    # A drop that is under way may have passed any key already.
    going = owner.state == DROPPING and not owner.drop_mark
    keys = (key for key in row_keys(client, lost) if going or is_stray(key))
    sum(_delete(fence_for(client, owner, dropping=True), keys))


def _delete(fence: Fence, keys: Iterator[bytes]) -> Iterator[int]:
    while True:
        size = _KEYS_PER_SHARDED_STEP if fence.client.servers.sharded else _KEYS_PER_STEP
        if not (step := list(itertools.islice(keys, size))):
            return
        yield fence.delete(step)


def _unregister(client: Client, manifest: Manifest) -> None:
    def require_unclaimed(stored: bytes | None) -> None:
        if stored is not None:
            raise ClaimLostError

    command = "SREM", REGISTRY_KEY, manifest.keys.stem
    with contextlib.suppress(ClaimLostError):
        try:
            Fence(client, manifest.keys.manifest_key, require_unclaimed).change([command])
        except FullError:
            client.call(*command)
    if read_manifest(client, manifest.keys.stem):
        client.call("SADD", REGISTRY_KEY, manifest.keys.stem)


def row_keys(client: Client, manifest: Manifest) -> Iterator[bytes]:
    """Plain ranges need no SCAN, which proxies lack and which can miss keys during a reshard."""
    keys = manifest.keys
    for table in manifest.tables:
        prefix = keys.row_prefix(table.id).encode()
        yield from (b"%b%d" % (prefix, row) for row in range(0 if table.hashed else table.shape[0]))
    if not (hashed := {table.id for table in manifest.tables if table.hashed}):
        return
    if client.ask_primaries("SCAN", 0, "COUNT", 1) is None:
        raise GraphEditError(
            f"version {keys.version} has hash tables, whose keys only SCAN can find, and "
            f"{client.name} does not allow it. Use a user that may SCAN, without a proxy"
        )
    for found in client.scan(keys.row_pattern()):
        yield from (key for key in found if (keys.parse_row(key) or (None,))[0] in hashed)

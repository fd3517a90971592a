"""Deletes a version: the digest first, so that serving stops cleanly, and the claim last."""

import contextlib
import itertools
from collections.abc import Iterator

from graphedit.core.names import REGISTRY_KEY
from graphedit.core.progress import progress
from graphedit.store.redis.client import Client
from graphedit.store.redis.connection import FullError
from graphedit.store.redis.fence import Fence
from graphedit.store.rows.stored import LAYOUTS
from graphedit.store.versions import digests
from graphedit.store.versions.manifest import (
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
            for count in _delete(fence, _row_keys(client, manifest)):
                deleted += count
                advance(count)
    except ClaimLostError:
        return deleted, False
    update(client, manifest, lambda _: None)
    _unregister(client, manifest)
    return deleted, True


def remove_strays(client: Client, lost: Manifest, owner: Manifest) -> None:
    """Rows that landed after their claim was lost, and that its next owner would never drop."""
    is_covered = LAYOUTS[owner.layout].covers(owner.keys, owner.tables)
    # A drop that is under way may have passed any key already.
    going = owner.state == DROPPING and not owner.drop_mark
    keys = (key for key in _row_keys(client, lost) if going or not is_covered(key))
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


def _row_keys(client: Client, manifest: Manifest) -> Iterator[bytes]:
    return LAYOUTS[manifest.layout].stored_keys(client, manifest.keys, manifest.tables)

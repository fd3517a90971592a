"""Choosing versions to drop, and dropping one without pulling it from under a delta."""

import dataclasses
import secrets
import time
from collections.abc import Collection, Sequence

from graphedit.core.errors import GraphEditError
from graphedit.core.text import listed
from graphedit.store.redis.client import Client
from graphedit.store.versions.manifest import (
    DROPPING,
    PUBLISHED,
    UPLOADING,
    Manifest,
    all_manifests,
    register,
    update,
)
from graphedit.store.versions.removal import remove_version

# A running upload updates its manifest every minute, but verification can be silent for long.
_ABANDONED_AFTER_SECONDS = 24 * 3600


def _is_going(manifest: Manifest) -> bool:
    return manifest.state == DROPPING and not manifest.drop_mark


def deltas_of(base: Manifest, manifests: Sequence[Manifest]) -> list[Manifest]:
    return [m for m in manifests if m.base_stem == base.stem and not _is_going(m)]


def needed_error(base: Manifest, deltas: Sequence[Manifest]) -> GraphEditError:
    return GraphEditError(
        f"version {base.version} is the base of {listed(d.version for d in deltas)}, which would "
        "stop serving. Drop those first"
    )


def all_but_last(
    manifests: Sequence[Manifest],
    key_prefix: str,
    count: int,
    protected: Collection[str],
    in_folder: Collection[str] | None = None,
) -> tuple[list[Manifest], dict[str, str]]:
    """What to drop, deltas before bases, and why each other version of the prefix is spared.

    With `in_folder`, the stems that a pruned folder holds, that folder says which are the newest.
    """
    ours = [manifest for manifest in manifests if manifest.key_prefix == key_prefix]
    newest = [m for m in ours if m.counts][::-1][:count]
    spared = {}
    for manifest in ours:
        running = time.time() - manifest.updated < _ABANDONED_AFTER_SECONDS
        # A run killed just after it renamed its folder leaves a served version "uploaded".
        recent = count and (len(newest) < count or manifest.created > newest[-1].created)
        if _is_going(manifest):
            continue
        if not manifest.is_readable:
            spared[manifest.version] = f"this release cannot read it ({manifest.state})"
        elif manifest.stem in protected:
            spared[manifest.version] = "a protected folder holds it"
        elif manifest.stem in (in_folder or ()):
            spared[manifest.version] = "a server may hold it until the run after its folder goes"
        elif in_folder is not None and manifest.counts:
            spared[manifest.version] = "its folder has gone, and its rows go at the next run"
        elif manifest in newest:
            spared[manifest.version] = f"it is among the last {count}"
        elif manifest.state not in (PUBLISHED, DROPPING) and running:
            spared[manifest.version] = "its upload may still be running"
        elif manifest.state not in (PUBLISHED, UPLOADING) and recent:
            spared[manifest.version] = "it is complete and recent, and may be served"
    staying = [m for m in manifests if m.key_prefix != key_prefix or m.version in spared]
    for manifest in ours:
        if not _is_going(manifest) and (deltas := deltas_of(manifest, staying)):
            spared.setdefault(
                manifest.version, f"it is the base of {listed(d.version for d in deltas)}"
            )
    going = [manifest for manifest in ours if manifest.version not in spared]
    return sorted(going, key=lambda manifest: not manifest.base_version), spared


def mark_retired(client: Client, manifests: Sequence[Manifest], in_folder: Collection[str]) -> None:
    """Notes which published versions have no folder, for the next drop."""

    def mark(current: Manifest) -> Manifest:
        retired = current.state == PUBLISHED and current.stem not in in_folder
        return current if current.partial else dataclasses.replace(current, retired=retired)

    for manifest in manifests:
        if manifest.state == PUBLISHED:
            update(client, manifest, mark)


def drop_version(client: Client, manifest: Manifest) -> int:
    """Returns the number of rows deleted.

    A delta claims itself and then checks its base; this marks the base and then looks for deltas.
    Whichever way the two interleave, at least one sees the other.
    """
    mark = secrets.token_hex(8)

    def set_mark(current: Manifest) -> Manifest:
        before = current.state_before_drop or current.state
        marked = dataclasses.replace(
            current, state=DROPPING, drop_mark=mark, state_before_drop=before
        )
        return current if _is_going(current) else marked

    def settle(current: Manifest) -> Manifest:
        if current.drop_mark != mark:
            return current  # Another drop has taken over, and decides.
        state = current.state_before_drop if deltas else DROPPING
        return dataclasses.replace(
            current, state=state or DROPPING, drop_mark=None, state_before_drop=None
        )

    register(client, manifest)
    if not update(client, manifest, set_mark):
        return 0
    deltas = deltas_of(manifest, all_manifests(client))
    if not (settled := update(client, manifest, settle)):
        return 0
    if _is_going(settled):
        return remove_version(client, settled)[0]
    if deltas:
        raise needed_error(manifest, deltas)
    raise GraphEditError(
        f"another run is dropping version {manifest.version}. Check with `graphedit versions`"
    )

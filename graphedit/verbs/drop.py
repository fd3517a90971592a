"""`drop`: deleting versions. It imports TensorFlow only if a folder has to be read."""

import os
from collections.abc import Sequence

from graphedit.core.errors import GraphEditError, UsageError
from graphedit.core.names import VersionKeys
from graphedit.core.options import RedisOptions, VersionOptions
from graphedit.core.reports import DropReport
from graphedit.store.redis.client import Client
from graphedit.store.versions.cleanup import all_but_last, deltas_of, drop_version, needed_error
from graphedit.store.versions.manifest import (
    DROPPING,
    Manifest,
    all_manifests,
    read_manifest,
    read_version,
)

_Path = str | os.PathLike[str]


def drop(
    redis_url: str | None = None,
    redis_passwd: str = "",
    *,
    model_version: str | int | None = None,
    keep_last: int | None = None,
    key_prefix: str = "",
    protect_dir: _Path | Sequence[_Path] = (),
    yes: bool = False,
    store: str | None = None,
    time_out: int = 1500,
) -> DropReport:
    """Deletes one version, or all but the last few of a prefix. Without `yes` it only lists."""
    given = locals()
    redis, version = RedisOptions.of(given), VersionOptions.of(given).model_version
    if (model_version is None) == (keep_last is None):
        raise UsageError("drop needs either --model_version or --keep_last")
    if not (redis_url or store):
        raise UsageError(
            "drop needs --redis_url or --store: it never deletes from a default address"
        )
    folders = [protect_dir] if isinstance(protect_dir, (str, os.PathLike)) else protect_dir
    protected = {stem for folder in folders for stem in _held_by(folder, key_prefix)}
    with Client.of(redis) as client:
        if keep_last is None:
            going, spared = _named(client, VersionKeys(key_prefix, version or ""), protected)
        else:
            going, spared = all_but_last(all_manifests(client), key_prefix, keep_last, protected)
        deleted = sum(drop_version(client, manifest) for manifest in going) if yes else 0
        prefixes = set() if going else {manifest.key_prefix for manifest in all_manifests(client)}
    # A forgotten prefix: it holds nothing, or not the version that was named.
    forgotten = key_prefix not in prefixes or keep_last is None
    others = sorted(prefixes - {key_prefix}) if forgotten else []
    return DropReport([manifest.report() for manifest in going], spared, yes, deleted, others)


def _named(
    client: Client, keys: VersionKeys, protected: set[str]
) -> tuple[list[Manifest], dict[str, str]]:
    if not (manifest := read_version(client, keys)):
        if client.call("GET", keys.digest_key) and not read_manifest(client, keys.stem):
            raise GraphEditError(
                f"version {keys.version} has lost its manifest, which lists its keys. Restore it "
                "with `graphedit upload`, then drop it"
            )
        return [], {
            keys.version: "this Redis holds no such version of graphedit's under this prefix"
        }
    if keys.stem in protected:
        raise GraphEditError(
            f"version {keys.version} is still in a --protect_dir folder. Remove it there first"
        )
    # An interrupted drop goes on to its own check, which takes the mark off a needed base.
    if manifest.state != DROPPING and (deltas := deltas_of(manifest, all_manifests(client))):
        raise needed_error(manifest, deltas)
    return [manifest], {}


def _held_by(folder: _Path, key_prefix: str) -> set[str]:
    """The stems of the models in or below a folder."""
    from graphedit.core import files
    from graphedit.savedmodel.record import read_record

    stems, stack = set(), [files.checked(folder)]
    while stack:
        if record := read_record(path := stack.pop()):
            stems.add(record.key_prefix + record.version)
            continue
        with files.reading(path):
            names = [name.rstrip("/") for name in files.gfile.listdir(path)]
        stems.update(key_prefix + name for name in names)  # One that is being copied counts too.
        stack += filter(files.gfile.isdir, (files.join(path, name) for name in names))
    return stems

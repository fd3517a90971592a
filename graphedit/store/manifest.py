"""A version's manifest, which is also the claim on its keys. docs/formats.md has the fields."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from graphedit.errors import GraphEditError
from graphedit.store.client import Client
from graphedit.store.keys import REGISTRY_KEY, VersionKeys, manifest_key
from graphedit.tables import Table

_FORMAT = 1
UPLOADING, UPLOADED, PUBLISHED, DROPPING = "uploading", "uploaded", "published", "dropping"


@dataclass(frozen=True)
class StoredTable:
    name: str
    id: int
    shape: list[int]
    dtype: str
    stored_format: str
    row_bytes: int
    hashed: bool
    own_rows: int  # Fewer than shape[0] in a delta.

    @classmethod
    def of(cls, table: Table, own_rows: int) -> StoredTable:
        shape, hashed = [table.rows, *table.row_shape], table.hash_keys is not None
        return cls(
            table.name,
            table.id,
            shape,
            table.dtype,
            table.stored_format,
            table.stored_bytes,
            hashed,
            own_rows,
        )


@dataclass(frozen=True)
class Manifest:
    version: str
    key_prefix: str
    digest: str
    tables: list[StoredTable]
    claim: str  # Random: tells this claim from a later one on the same version.
    base_version: str | None = None
    base_digest: str | None = None
    state: str = UPLOADING
    joined: bool = False  # Another run relies on the rows, so a failing one leaves them.
    created: float = field(default_factory=time.time)
    updated: float = field(default_factory=time.time)
    # While a drop still looks for deltas: its own random mark, and the state to go back to.
    drop_mark: str | None = None
    state_before_drop: str | None = None

    @property
    def keys(self) -> VersionKeys:
        return VersionKeys(self.key_prefix, self.version)

    @property
    def base_stem(self) -> str | None:
        return self.key_prefix + self.base_version if self.base_version else None

    def to_bytes(self) -> bytes:
        return json.dumps({"format": _FORMAT, **dataclasses.asdict(self)}).encode()


def _parse(client: Client, key: str, stored: bytes) -> Manifest:
    try:
        fields = json.loads(stored)
        if (found := fields.pop("format")) > _FORMAT:
            raise GraphEditError(
                f"{key} in {client.name} has format {found}. Upgrade graphedit to use it"
            )
        return Manifest(
            **{**fields, "tables": [StoredTable(**table) for table in fields["tables"]]}
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise GraphEditError(
            f"the key {key} in {client.name} holds something other than a graphedit manifest. "
            "Choose another --model_version or --key_prefix"
        ) from error


def read_manifest(client: Client, stem: str) -> Manifest | None:
    stored = client.call("GET", key := manifest_key(stem))
    return None if stored is None else _parse(client, key, stored)


def registered(client: Client) -> set[str]:
    return {stem.decode() for stem in client.call("SMEMBERS", REGISTRY_KEY)}


def register(client: Client, manifest: Manifest) -> None:
    """If a finished version is not listed, the list was lost, and its deltas are missing too."""
    if manifest.keys.stem in registered(client):
        return
    if manifest.state in (UPLOADED, PUBLISHED):
        for key in (key for keys in client.scan(manifest_key("*")) for key in keys):
            with contextlib.suppress(GraphEditError, UnicodeDecodeError):  # Someone else's key.
                found = _parse(client, key.decode(), client.call("GET", key.decode()))
                client.call("SADD", REGISTRY_KEY, found.keys.stem)
    client.call("SADD", REGISTRY_KEY, manifest.keys.stem)


def read_version(client: Client, keys: VersionKeys) -> Manifest | None:
    """Version 21 of prefix "a" has the stem of version 1 of prefix "a2", and is not that one."""
    manifest = read_manifest(client, keys.stem)
    return manifest if manifest and manifest.keys == keys else None


def all_manifests(client: Client) -> list[Manifest]:
    """Oldest first."""
    found = (read_manifest(client, stem) for stem in registered(client))
    return sorted(filter(None, found), key=lambda manifest: (manifest.created, manifest.version))


def update(
    client: Client, claimed: Manifest, change: Callable[[Manifest], Manifest | None]
) -> Manifest | None:
    """Applies `change` atomically (None deletes). Gives the result; None if the claim is gone."""
    key = claimed.keys.manifest_key
    while (stored := client.call("GET", key)) is not None:
        current = _parse(client, key, stored)
        if current.claim != claimed.claim:
            break
        changed = change(current)
        if changed == current or client.swap(key, stored, changed.to_bytes() if changed else None):
            return changed
    return None

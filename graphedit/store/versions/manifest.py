"""A version's manifest, which is also the claim on its keys. docs/formats.md has the fields."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, TypeVar

from graphedit.core.entries import Hashing
from graphedit.core.errors import GraphEditError
from graphedit.core.names import REGISTRY_KEY, VersionKeys, manifest_key
from graphedit.core.options import KEYS, PACKED
from graphedit.core.reports import VersionReport
from graphedit.core.tables import Blocks, StoredTable
from graphedit.store.redis.client import Client
from graphedit.store.redis.fence import Fence

T = TypeVar("T", "Manifest", StoredTable)
_FORMATS = {KEYS: 1, PACKED: 2}  # By layout: the first release still reads what it could write.
_NESTED = {"blocks": Blocks, "hashing": Hashing}
UPLOADING, UPLOADED, PUBLISHED, DROPPING = "uploading", "uploaded", "published", "dropping"
NEWER, UNREADABLE = "newer format", "unreadable"  # Never stored: such a version is only listed.


class ClaimLostError(GraphEditError):
    """The version is no longer this run's to change."""


@dataclass(frozen=True)
class Manifest:
    """What Redis records of one version: its tables, its state and who claimed it."""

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
    layout: str = KEYS
    partial: bool = False  # A base of which only the rows that its deltas read were restored.
    retired: bool = False  # A drop found its folder gone, and the next one deletes it.
    unknown: dict[str, Any] = field(default_factory=dict)  # A later release's fields.

    @property
    def keys(self) -> VersionKeys:
        return VersionKeys(self.key_prefix, self.version)

    @property
    def stem(self) -> str:
        return self.key_prefix + self.version

    @property
    def is_readable(self) -> bool:
        return self.state not in (NEWER, UNREADABLE)

    @property
    def base_stem(self) -> str | None:
        return self.key_prefix + self.base_version if self.base_version else None

    @property
    def counts(self) -> bool:
        """Whether it can be one of the newest versions."""
        return self.state == PUBLISHED and not (self.partial or self.retired)

    def touched(self, **changes: Any) -> Manifest:
        return dataclasses.replace(self, **changes, updated=time.time())

    def report(self) -> VersionReport:
        return VersionReport(
            version=self.version,
            key_prefix=self.key_prefix,
            created=datetime.fromtimestamp(self.created, timezone.utc).isoformat("T", "seconds"),
            tables=len(self.tables),
            rows=sum(table.own_rows for table in self.tables),
            bytes=sum(table.own_rows * table.row_bytes for table in self.tables),
            base_version=self.base_version,
            state=self.state,
            layout=self.layout,
            partial=self.partial,
            retired=self.retired,
        )

    def to_bytes(self) -> bytes:
        fields = {**_fields(self), "tables": [_fields(table) for table in self.tables]}
        return json.dumps({"format": _FORMATS[self.layout], **fields}, default=vars).encode()

    def require_readable(self, client: Client) -> None:
        where = f"{manifest_key(self.stem)} in {client.name}"
        if self.state == NEWER:
            raise GraphEditError(
                f"{where} has format {self.unknown['format']}. Upgrade graphedit to use it"
            )
        if self.state == UNREADABLE:
            raise GraphEditError(
                f"the key {where} holds something other than a graphedit manifest. Choose another "
                "--model_version or --key_prefix"
            )


def _fields(stored: Manifest | StoredTable) -> dict[str, Any]:
    """Without those that format 1 lacks, unless they say something."""
    unsaid: dict[str, Any] = {
        "unknown": stored.unknown,
        "layout": KEYS,
        "blocks": None,
        "hashing": None,
    }
    unsaid |= {"partial": False, "retired": False}
    return {n: v for n, v in vars(stored).items() if (n, v) not in unsaid.items()} | stored.unknown


def _build(kind: type[T], fields: dict[str, Any]) -> T:
    known = kind.__annotations__.keys() - {"unknown"}
    unknown = {name: value for name, value in fields.items() if name not in known}
    given = {name: fields[name] for name in known & fields.keys()}
    nested = {name: _NESTED[name](**given[name]) for name in _NESTED if given.get(name)}
    return kind(**given | nested, unknown=unknown)


def _parse(stem: str, stored: bytes) -> Manifest:
    """Never fails: one version's manifest must not stand in the way of the others."""
    opaque = Manifest(stem, "", "", [], "", state=UNREADABLE, created=0)
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        fields = json.loads(stored)
        number, layout = fields.pop("format"), fields.get("layout", KEYS)
        if number <= _FORMATS[PACKED] and layout in _FORMATS:
            tables = [_build(StoredTable, table) for table in fields["tables"]]
            return _build(Manifest, {**fields, "tables": tables})
        # Every format keeps these fields' meaning, so that older releases honour a delta's base.
        kinds = {"version": str, "key_prefix": str, "base_version": str, "created": (int, float)}
        lasting = {n: fields[n] for n, kind in kinds.items() if isinstance(fields.get(n), kind)}  # type: ignore[arg-type]
        return dataclasses.replace(opaque, **lasting, state=NEWER, unknown={"format": number})
    return opaque


def read_manifest(client: Client, stem: str) -> Manifest | None:
    stored = client.call("GET", manifest_key(stem))
    return None if stored is None else _parse(stem, stored)


def fence_for(client: Client, claimed: Manifest, dropping: bool = False) -> Fence:
    """Holds for as long as this very claim does. An upload's also ends when a drop begins."""

    def require(stored: bytes | None) -> None:
        current = _parse(claimed.stem, stored or b"")
        if current.claim != claimed.claim or (current.state == DROPPING and not dropping):
            raise lost_error(client, claimed)

    return Fence(client, manifest_key(claimed.stem), require)


def lost_error(client: Client, claimed: Manifest) -> ClaimLostError:
    return ClaimLostError(
        f"version {claimed.version} was dropped from {client.name}, or its manifest evicted, while "
        "this run was at work. Run the command again"
    )


def registered(client: Client) -> set[str]:
    return {stem.decode() for stem in client.call("SMEMBERS", REGISTRY_KEY)}


def register(client: Client, manifest: Manifest) -> None:
    """If a finished version is not listed, the list was lost, and its deltas are missing too."""
    if manifest.keys.stem in registered(client):
        return
    if manifest.state in (UPLOADED, PUBLISHED):
        for key in client.scan(manifest_key("*")):
            with contextlib.suppress(GraphEditError, UnicodeDecodeError):  # Someone else's key.
                found = read_manifest(client, stem := key.decode().removesuffix(manifest_key("")))
                if found and found.state != UNREADABLE:
                    client.call("SADD", REGISTRY_KEY, stem)
    client.call("SADD", REGISTRY_KEY, manifest.keys.stem)


def read_version(client: Client, keys: VersionKeys) -> Manifest | None:
    """Version 21 of prefix "a" has the stem of version 1 of prefix "a2", and is not that one."""
    if manifest := read_manifest(client, keys.stem):
        manifest.require_readable(client)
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
        current = _parse(claimed.stem, stored)
        if current.claim != claimed.claim:
            break
        changed = change(current)
        if changed == current or client.swap(key, stored, changed.to_bytes() if changed else None):
            return changed
    return None

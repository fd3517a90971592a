"""Works back from a converted model's folder alone to its rows. It does not import TensorFlow."""

from __future__ import annotations

import dataclasses
import functools
import os
import secrets

import numpy as np

from graphedit.core.checksums import ListedTable
from graphedit.core.errors import GraphEditError
from graphedit.core.names import VersionKeys
from graphedit.core.options import RedisOptions
from graphedit.core.tables import Ids
from graphedit.savedmodel.listing import changed_rows, int64_tensors, read_listing
from graphedit.savedmodel.record import ConversionRecord
from graphedit.store.redis.client import Client
from graphedit.store.rows.listed import ListedRows, Listing, byte_table
from graphedit.store.rows.stored import LAYOUTS
from graphedit.store.versions import digests
from graphedit.store.versions.manifest import PUBLISHED, Manifest, read_version, register

_PROBED_KEYS = 1000


class UnlistedError(GraphEditError):
    """Neither the folder nor Redis says what the version's tables are."""


def serving_redis(record: ConversionRecord, given: RedisOptions) -> RedisOptions:
    """Without an address of the user's, the Redis that the model would use when served."""
    store = given.store or record.store
    served = None if store else os.environ.get("GRAPHEDIT_REDIS_URL") or record.url
    return dataclasses.replace(given, redis_url=given.redis_url or served, store=store)


def listed_rows(folder: str, record: ConversionRecord, client: Client) -> ListedRows:
    """The first release listed nothing in the folder, so `client`'s manifests stand in."""
    layout, keys = LAYOUTS[record.layout], VersionKeys(record.key_prefix, record.version)
    base_keys = VersionKeys(record.key_prefix, record.base_version or record.version)
    changes = changed_rows(folder) if record.base_version else {}
    if (listed := read_listing(folder, record.digest)) is None:
        own = _manifest(client, keys, record.digest).tables
        bases = _manifest(client, base_keys, record.base_digest).tables if changes else []
        shared, names = {t.name: t for t in bases if t.name in changes}, {t.name for t in own}
        listed = [
            ListedTable(
                t, shared.get(t.name), index=min(names & {f"{t.name} (index)"}, default=None)
            )
            for t in own
        ]
    listing = {table.stored.name: table for table in listed}

    @functools.lru_cache(1)
    def sorted_keys(name: str) -> Ids:
        """Where the folder does not name their tensor, it is the one that Redis knows best."""
        table, placement = listing[name], rows.placements[name]

        def known(ids: Ids) -> int:
            some = np.unique(ids[:: 1 + len(ids) // _PROBED_KEYS])
            return sum(
                client.count_rows(at.key_prefix, some)
                for at in (placement.own, placement.base)
                if at
            )

        found = int64_tensors(folder, table.stored.shape[0], table.hash_keys)
        if not (options := [ids for ids in found if (ids[1:] > ids[:-1]).all()]):
            raise GraphEditError(
                f"{folder} lacks the keys of {name!r}. Copy the converted model again"
            )
        return max(options, key=known) if len(options) > 1 else options[0]

    rows = ListedRows(
        keys,
        record.digest,
        layout,
        [byte_table(table.stored) for table in listed],
        Listing(listing, changes, sorted_keys),
        {
            name: (layout.locate(base_keys, record.base_digest or "", table.base), changes[name])
            for name, table in listing.items()
            if table.base
        },
        listing=listing,
    )
    return rows


def _manifest(client: Client, keys: VersionKeys, digest: str | None) -> Manifest:
    if not (found := read_version(client, keys)) or found.digest != digest:
        raise UnlistedError(
            f"{client.name} does not hold version {keys.stem}, whose manifest is the only list of "
            "a first-release model's tables. Upload it from its export"
        )
    return found


def relist(client: Client, folder: str, record: ConversionRecord) -> None:
    """Before a folder goes. If a lost node took the manifests, only it lists their keys."""
    if not (listed := read_listing(folder, record.digest)):
        return
    own = Manifest(record.version, record.key_prefix, record.digest, [t.stored for t in listed], "")
    wanted = [own]
    if shared := [table.base for table in listed if table.base]:
        base = record.base_version or "", record.key_prefix, record.base_digest or ""
        wanted.append(Manifest(*base, shared, ""))
    for manifest in wanted:
        if digests.held(client, manifest.keys) == {manifest.digest}:
            stand_in = manifest.touched(
                claim=secrets.token_hex(8), layout=record.layout, state=PUBLISHED, partial=True
            )
            client.call("SET", manifest.keys.manifest_key, stand_in.to_bytes(), "NX")
            register(client, stand_in)

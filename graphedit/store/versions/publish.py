"""From an unclaimed version to one that the op serves."""

import dataclasses
import secrets
from collections.abc import Callable

from graphedit.core.options import RedisOptions
from graphedit.store.redis.client import Client
from graphedit.store.redis.replicas import await_replicas, count_replicas
from graphedit.store.rows.stored import VersionRows
from graphedit.store.rows.upload import RowUpload
from graphedit.store.versions.bases import compared, require_base
from graphedit.store.versions.claim import Claim
from graphedit.store.versions.manifest import PUBLISHED, UPLOADING, Manifest


def new_claim(client: Client, rows: VersionRows, base: Manifest | None, created: float) -> Claim:
    """Not yet taken, so that whoever may have to abandon it holds it first."""
    identity = (base.version, base.digest) if base else (None, None)
    keys, mark = rows.keys, secrets.token_hex(8)
    # `Claim.place` records the blocks, once a delta knows them.
    tables = [dataclasses.replace(table, blocks=None) for table in rows.stored]
    manifest = Manifest(keys.version, keys.key_prefix, rows.digest, tables, mark, *identity)
    return Claim(client, dataclasses.replace(manifest, created=created, layout=rows.layout.name))


def upload_version(
    claim: Claim,
    rows: VersionRows,
    base: Manifest | None,
    options: RedisOptions,
    notify: Callable[[str], None],
    *,
    compare: bool = False,
    mend_base: bool = False,
) -> tuple[VersionRows, int]:
    """Returns the rows as they were placed, and the number of keys written.

    With `compare`, finds the rows that differ from `base`. Otherwise `rows` already says which.
    With `mend_base`, restores the rows that it reads from the base, and claims a base that is new.
    """
    client = claim.client
    # A checkpoint's checksum fails only at a tensor's end, which is too late once rows are written.
    names = {table.stored.name for table in rows.listed if table.base}

    def rows_match() -> bool:
        return not any(table.differing for table in rows.check(client))

    claim.take(
        lambda: rows.layout.foreign_key(client, rows.keys, rows.tables, rows.reader), rows_match
    )
    if base and base.partial and mend_base:
        ids = {table.name: table.id for table in base.tables if table.name in names}
        shared = [dataclasses.replace(t, id=ids[t.name]) for t in rows.tables if t.name in ids]
        claim.base = Claim(client, base)
        claim.base.take(
            lambda: rows.layout.foreign_key(client, base.keys, shared, rows.reader), rows_match
        )
    elif base:
        # A drop marks the base and then looks for deltas, so one of the two sees the other.
        require_base(client, base.keys, base.digest)
    if base and compare:
        rows = compared(client, rows, base, notify)
    claim.place(rows.stored)
    replicas = count_replicas(client) if options.replica_wait_s else None
    state = claim.manifest.state
    upload = RowUpload(
        rows, claim.fence(), options.max_upload_mb_per_s, claim.show_life, notify, mend_base
    )
    written = upload.run(claim.is_ours, complete=state != UPLOADING)
    if claim.base:
        claim.base.mark_uploaded(claim.base.manifest.tables, needs_base=False)
        claim.base.mark_published()
    claim.mark_uploaded(rows.stored, needs_base=bool(rows.shared))
    if options.replica_wait_s and (written or state != PUBLISHED):
        client.servers.disturbed = False
        await_replicas(client, f"{rows.keys.stem}:wait:", replicas, options.replica_wait_s, notify)
        if client.servers.disturbed:  # The wait may have ended on a new primary.
            upload.require_every_row()
    return rows, written

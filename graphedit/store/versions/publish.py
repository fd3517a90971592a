"""From an unclaimed version to one that the op serves."""

import dataclasses
import secrets
from collections import deque
from collections.abc import Callable

from graphedit.core.options import RedisOptions
from graphedit.store.redis.client import Client
from graphedit.store.redis.replicas import await_replicas, count_replicas
from graphedit.store.rows.delta import find_changes
from graphedit.store.rows.renumber import renumbered
from graphedit.store.rows.stored import VersionRows
from graphedit.store.rows.upload import RowUpload
from graphedit.store.versions.bases import base_tables, on_base, require_base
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
    compare: bool,
    options: RedisOptions,
    notify: Callable[[str], None],
) -> tuple[VersionRows, int]:
    """Returns the rows as they were placed, and the number of keys written.

    With `compare`, finds the rows that differ from `base`. Otherwise `rows` already says which.
    """
    client = claim.client
    for table in rows.tables:  # A checksum fails only at a tensor's end: too late, once written.
        deque(rows.reader.chunks(table), maxlen=0)
    claim.take(
        lambda: rows.layout.foreign_key(client, rows.keys, rows.tables, rows.reader),
        lambda: not any(table.differing for table in rows.check(client)),
    )
    if base:
        # A drop marks the base and then looks for deltas, so one of the two sees the other.
        require_base(client, base.keys, base.digest)
    if base and compare:
        rows, known = renumbered(client, rows, alike := base_tables(rows, base), only=alike)
        rows = on_base(rows, base, find_changes(client, rows, alike, known, base.version, notify))
    claim.place(rows.stored)
    replicas = count_replicas(client) if options.replica_wait_s else None
    state = claim.manifest.state
    upload = RowUpload(rows, claim.fence(), options.max_upload_mb_per_s, claim.show_life, notify)
    written = upload.run(claim.is_ours, complete=state != UPLOADING, mend_base=not compare)
    claim.mark_uploaded(rows.stored, needs_base=bool(rows.shared))
    if options.replica_wait_s and (written or state != PUBLISHED):
        client.servers.disturbed = False
        await_replicas(client, f"{rows.keys.stem}:wait:", replicas, options.replica_wait_s, notify)
        if client.servers.disturbed:  # The wait may have ended on a new primary.
            upload.require_every_row()
    return rows, written

"""`upload`: a converted model's rows, written from its export or another Redis, or checked."""

from __future__ import annotations

import dataclasses
import time

from graphedit.core import files
from graphedit.core.errors import GraphEditError, UsageError
from graphedit.core.names import VersionKeys
from graphedit.core.options import ModelOptions, Names, RedisOptions
from graphedit.core.progress import Notices
from graphedit.core.reports import NO_CHECKSUMS, UploadReport
from graphedit.savedmodel.record import RECORD_FILE, ConversionRecord, require_record
from graphedit.store.redis.address import Address
from graphedit.store.redis.client import Client
from graphedit.store.rows.stored import VersionRows
from graphedit.store.versions import digests
from graphedit.store.versions.bases import partial_base, require_base
from graphedit.store.versions.manifest import read_version
from graphedit.store.versions.publish import new_claim, upload_version
from graphedit.workflow.listed import UnlistedError, listed_rows, serving_redis

_SOURCE_VARIABLES = "GRAPHEDIT_FROM_REDIS"  # So that one Redis never gets the other's password.


def upload(
    saved_model_dir: files.Path | None = None,
    converted_dir: files.Path | None = None,
    redis_url: str | None = None,
    redis_passwd: str = "",
    *,
    check: bool = False,
    store: str | None = None,
    from_redis_url: str | None = None,
    from_store: str | None = None,
    time_out: int = 1500,
    tags: Names = "serve",
    op_library: Names = (),
    max_upload_mb_per_s: float | None = None,
    replica_wait_s: float = 60,
) -> UploadReport:
    """Writes the rows that Redis lacks. With `check`, reads every row instead and writes nothing.

    They come from `saved_model_dir`, or from the Redis of `from_redis_url` or `from_store`. `check`
    needs neither. Without `redis_url` or `store`, it goes to the Redis that the model would use.
    """
    given = locals()
    redis, model = RedisOptions.of(given), ModelOptions.of(given)
    copies = from_redis_url is not None or from_store is not None
    if converted_dir is None:
        raise UsageError("upload needs --converted_dir")
    if copies == (check or saved_model_dir is not None):
        raise UsageError(
            "upload takes its rows from --saved_model_dir, or else from --from_redis_url or "
            "--from_store. --check needs neither, and takes no second Redis"
        )
    record = require_record(folder := files.checked(converted_dir))
    if redis_url and from_store == record.store:  # The target must not get the source's password.
        record = dataclasses.replace(record, store="")
    redis, notices = serving_redis(record, redis), Notices()
    with Client.of(redis) as client:
        report = UploadReport(record.version, client.address.url, True, notices=notices)
        # So that restoring old versions does not make them the newest for --keep_last.
        created = min(time.time(), files.modified(files.join(folder, RECORD_FILE)))
        if copies:
            address = Address.resolve(from_redis_url, store=from_store)
            if not from_store:
                address = dataclasses.replace(address, variables=_SOURCE_VARIABLES)
            with Client(address, time_out) as source:
                report.keys_written = _copy(source, client, folder, record, created, redis, notices)
        elif saved_model_dir is None:
            try:
                listed = listed_rows(folder, record, client)
            except UnlistedError as error:
                notices.add(str(error))
                return dataclasses.replace(report, passed=False)
            if any(table.sums is None for table in listed.listed):
                notices.add(NO_CHECKSUMS)
            _check(listed, client, report, notices)
        else:
            # Only the export needs TensorFlow.
            from graphedit.savedmodel.folder import SavedModelFolder
            from graphedit.workflow.conversion import undoing
            from graphedit.workflow.recorded import plan_again, recorded_rows

            export, plan = plan_again(saved_model_dir, folder, record, model)
            notices += export.notices
            rows, base = recorded_rows(
                client, export, plan, SavedModelFolder(folder, model.tags), record
            )
            if check:
                return _check(rows, client, report, notices)
            with undoing(claim := new_claim(client, rows, base, created), notices):
                _, report.keys_written = upload_version(
                    claim, rows, base, redis, notices.add, mend_base=True
                )
            claim.mark_published()
    return report


def _check(
    rows: VersionRows, client: Client, report: UploadReport, notices: Notices
) -> UploadReport:
    report.checked = rows.check(client)
    places = (at for placed in rows.placements.values() for at in (placed.own, placed.base) if at)
    for key, digest in {at.digest_key: at.digest for at in places}.items():
        keys = VersionKeys(prefix := rows.keys.key_prefix, key[len(prefix) :].rpartition(":")[0])
        if faulty := digests.unservable(client, keys, digest):
            notices.add(f"{faulty[0]} is missing or wrong, so the model would not load")
            report.passed = False
    report.passed &= not any(table.missing or table.differing for table in report.checked)
    return report


def _copy(
    source: Client,
    client: Client,
    folder: str,
    record: ConversionRecord,
    created: float,
    redis: RedisOptions,
    notices: Notices,
) -> int:
    """A copy that fails keeps its claim and its rows, so that the next one resumes."""
    rows = dataclasses.replace(listed_rows(folder, record, source), source=source)
    if any(table.sums is None for table in rows.listed):
        notices.add(NO_CHECKSUMS)
        # Then only its digests vouch for the source.
        if not _check(rows, source, UploadReport("", "", True), notices).passed:
            raise GraphEditError(
                f"version {record.version} is not whole in {source.name}. Upload it from its export"
            )
    base = None
    if tables := [table.base for table in rows.listed if table.base]:
        keys, digest = VersionKeys(record.key_prefix, record.base_version or ""), record.base_digest
        # Any of the base's other tables that outlived their manifest must go with it one day.
        if (whole := read_version(source, keys)) and whole.digest == digest:
            tables = list({table.id: table for table in (*whole.tables, *tables)}.values())
        base = partial_base(client, keys, digest or "", tables, record.layout)
        base = base or require_base(client, keys, digest)
    original = read_version(source, rows.keys)
    claim = new_claim(client, rows, base, original.created if original else created)
    _, written = upload_version(claim, rows, base, redis, notices.add, mend_base=True)
    claim.mark_published()
    return written

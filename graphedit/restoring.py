"""`upload`: a converted model's rows, written or checked from its original."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

from graphedit import files
from graphedit.errors import GraphEditError
from graphedit.graph.converted import changed_rows
from graphedit.options import (
    Names,
    require_replica_wait,
    require_time_out,
    require_upload_rate,
    split_names,
)
from graphedit.original import Original
from graphedit.progress import Notices
from graphedit.reports import UploadReport
from graphedit.savedmodel.folder import Folder
from graphedit.savedmodel.record import RECORD_FILE, require_record
from graphedit.store import digests
from graphedit.store.address import Address
from graphedit.store.client import Client
from graphedit.store.delta import require_base
from graphedit.store.keys import VersionKeys
from graphedit.store.upload import Upload


class OtherOriginalError(GraphEditError):
    """The export is not the one that the model was converted from."""


def upload(
    saved_model_dir: files.Path,
    converted_dir: files.Path,
    redis_url: str | None = None,
    redis_passwd: str = "",
    *,
    check: bool = False,
    time_out: int = 1500,
    tags: Names = "serve",
    op_library: Names = (),
    max_upload_mb_per_s: float | None = None,
    replica_wait_s: float = 60,
) -> UploadReport:
    """Writes the rows that Redis lacks. With `check`, reads every row instead and writes nothing.

    Without `redis_url`, it goes to the Redis that the model would use when served.
    """
    require_time_out(time_out)
    require_upload_rate(max_upload_mb_per_s)
    require_replica_wait(replica_wait_s)
    converted = Folder(converted_dir, split_names(tags))
    with recorded_upload(
        saved_model_dir, converted, redis_url, redis_passwd, time_out, tags, op_library
    ) as (job, notices):
        job.mb_per_second, job.replica_wait_s = max_upload_mb_per_s, replica_wait_s
        report = UploadReport(job.keys.version, job.client.address.url, True, notices=notices)
        if check:
            report.checked = job.check()
            if faulty := digests.unservable(job.client, job.keys, job.digest):
                notices.add(f"{faulty[0]} is missing or wrong, so the model would not load")
            report.passed = not faulty and not any(
                table.missing or table.differing for table in report.checked
            )
            return report
        try:
            report.keys_written = job.run(compare_with_base=False)
        except BaseException:
            job.claim.abandon()
            raise
        job.claim.mark_published()
    return report


@contextlib.contextmanager
def recorded_upload(
    saved_model_dir: files.Path,
    converted: Folder,
    redis_url: str | None,
    redis_passwd: str,
    time_out: int,
    tags: Names,
    op_library: Names,
) -> Iterator[tuple[Upload, Notices]]:
    """The upload that a converted model records, from its original."""
    record = require_record(converted.path)
    original = Original(
        saved_model_dir,
        tags=tags,
        tables=record.tables,
        store_as=record.store_as,
        op_library=op_library,
    )
    mismatch = f"{original.where} is not the model that {converted.path} was converted from"
    try:
        plan = original.plan
    except GraphEditError as error:
        raise OtherOriginalError(f"{mismatch}: {error}") from error
    if plan.digest(record.base_digest or "") != record.digest:
        raise OtherOriginalError(f"{mismatch}: its tables hold other values. Pass that very export")

    served_url = None if record.store else os.environ.get("GRAPHEDIT_REDIS_URL") or record.url
    address = Address.resolve(redis_url or served_url, redis_passwd, record.store)
    keys, changes = VersionKeys(record.key_prefix, record.version), changed_rows(converted.meta)
    with Client(address, time_out) as client:
        base = None
        if changes and record.base_version:
            base = require_base(
                client, VersionKeys(record.key_prefix, record.base_version), record.base_digest
            )
        job = Upload(
            client,
            keys,
            record.digest,
            plan.tables,
            original.rows,
            original.notices.add,
            base,
            # So that restoring old versions does not make them the newest for --keep_last.
            created=min(time.time(), files.modified(files.join(converted.path, RECORD_FILE))),
        )
        job.use_changes(changes)
        yield job, original.notices

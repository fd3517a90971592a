"""`upload`: a converted model's rows, written or checked from its original."""

import time

from graphedit.core import files
from graphedit.core.options import ModelOptions, Names, RedisOptions
from graphedit.core.reports import UploadReport
from graphedit.savedmodel.folder import SavedModelFolder
from graphedit.savedmodel.record import RECORD_FILE, require_record
from graphedit.store.redis.client import Client
from graphedit.store.versions import digests
from graphedit.store.versions.publish import new_claim, upload_version
from graphedit.workflow.conversion import undoing
from graphedit.workflow.recorded import plan_again, recorded_rows, serving_redis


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
    given = locals()
    redis, model = RedisOptions.of(given), ModelOptions.of(given)
    converted = SavedModelFolder(converted_dir, model.tags)
    record = require_record(converted.path)
    export, plan = plan_again(saved_model_dir, converted.path, record, model)
    with Client.of(serving_redis(record, redis)) as client:
        rows, base = recorded_rows(client, export, plan, converted, record)
        report = UploadReport(record.version, client.address.url, True, notices=export.notices)
        if check:
            report.checked = rows.check(client)
            if faulty := digests.unservable(client, rows.keys, record.digest):
                export.notices.add(f"{faulty[0]} is missing or wrong, so the model would not load")
            report.passed = not (faulty or any(t.missing or t.differing for t in report.checked))
            return report
        # So that restoring old versions does not make them the newest for --keep_last.
        created = min(time.time(), files.modified(files.join(converted.path, RECORD_FILE)))
        with undoing(claim := new_claim(client, rows, base, created), export.notices):
            _, report.keys_written = upload_version(
                claim, rows, base, False, redis, export.notices.add
            )
        claim.mark_published()
    return report

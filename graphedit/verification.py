"""`verify`: the check that `convert` runs, on its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from graphedit import files
from graphedit.errors import GraphEditError, UsageError
from graphedit.graph.converted import looked_up_tables
from graphedit.graph.describe import describe_signatures
from graphedit.graph.model import Model
from graphedit.inputs import Sample, SignatureSpec
from graphedit.options import Names, SampleOptions, as_list, require_time_out, split_names
from graphedit.progress import Notices
from graphedit.reports import VerifyReport
from graphedit.restoring import OtherOriginalError, recorded_upload
from graphedit.runtime.child import require_memory_for, run_in_child
from graphedit.runtime.compare import Tolerance
from graphedit.runtime.library import load_custom_ops
from graphedit.runtime.trial import Reached, Trial
from graphedit.samples.sample import make_sample
from graphedit.savedmodel.folder import Folder
from graphedit.savedmodel.record import require_record
from graphedit.store.address import Address, variable_stem
from graphedit.store.upload import Upload
from graphedit.text import counted


def prepare_sample(
    options: SampleOptions,
    specs: Mapping[str, SignatureSpec],
    folder: Folder,
    table_rows: Iterable[int],
    notify: Callable[[str], None],
) -> Sample | None:
    """Reads the rows, and refuses a comparison for which the original would not fit in memory."""
    id_limit = min((rows for rows in table_rows if rows > 1), default=1)
    sample = make_sample(options, specs, folder.path, id_limit, notify)
    if sample and not options.smoke_only:
        require_memory_for(folder.size())
    return sample


def verify(
    saved_model_dir: files.Path | None,
    converted_dir: files.Path,
    test_data_path: Any = None,
    *,
    redis_url: str | None = None,
    redis_passwd: str = "",
    time_out: int | None = None,
    tags: Names = "serve",
    op_library: Names = (),
    test_rows: int = 256,
    stratify_by: Names = (),
    group_weighting: str = "uniform",
    seed: int = 0,
    synthetic: bool = False,
    input_map: Mapping[str, str] | None = None,
    signature: str | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    smoke_only: bool = False,
) -> VerifyReport:
    """Compares a converted model with its original. A difference is in the report, not raised.

    `test_data_path` may also be a DataFrame, an Arrow table or a dict of arrays. Without
    `redis_url`, the model finds its Redis as it would when served.
    """
    options = SampleOptions(
        test_data_path,
        test_rows,
        split_names(stratify_by),
        group_weighting,
        seed,
        synthetic,
        input_map or {},
        signature,
        atol,
        rtol,
        smoke_only,
    )
    require_time_out(time_out)
    load_custom_ops(custom_ops := as_list(op_library))
    converted = Folder(converted_dir, tag_list := split_names(tags))
    record, notices = require_record(converted.path), Notices()
    original = None
    if not smoke_only:
        if saved_model_dir is None:
            raise UsageError("verify needs the original in --saved_model_dir, or --smoke_only")
        if looked_up_tables((original := Folder(saved_model_dir, tag_list)).meta):
            raise GraphEditError(
                f"{original.path} is already converted. Pass the original as --saved_model_dir"
            )
    specs = describe_signatures(Model((original or converted).meta))
    rows = looked_up_tables(converted.meta).values()
    if not (sample := prepare_sample(options, specs, original or converted, rows, notices.add)):
        raise GraphEditError(
            "there are no rows to verify on. Pass --test_data_path, or --synthetic for a first "
            "trial"
        )

    environment = {"GRAPHEDIT_TIMEOUT_MS": str(time_out)} if time_out else {}
    if redis_url:
        environment |= Address.resolve(redis_url, redis_passwd, record.store).environment()
    elif redis_passwd:
        stem = variable_stem(record.store)
        environment |= {f"{stem}_PASSWORD": redis_passwd, f"{stem}_PASSWORD_FILE": ""}
    with contextlib.ExitStack() as stack:
        rows_in_redis = None
        if original and record.store_as:
            login = redis_url, redis_passwd, time_out or record.timeout_ms
            try:
                job = recorded_upload(original.path, converted, *login, tags, op_library)
                rows_in_redis, _ = stack.enter_context(job)
            except OtherOriginalError as error:
                notices.add(f"the stored rows were not checked: {error}")
        trial = Trial(
            original.path if original else None,
            converted.path,
            tag_list,
            record.tables,
            sample,
            tolerance_for(options, rows_in_redis, record.store_as),
            custom_ops=custom_ops,
        )
        report, reached = run_in_child(trial, environment)
        if rows_in_redis:
            check_lossy_rows(report, reached, rows_in_redis)
    report.warnings += notices
    return report


def tolerance_for(
    options: SampleOptions, upload: Upload | None, store_as: str | None = None
) -> Tolerance:
    """Reads the tables that are stored in a smaller format, for the scale of their values."""
    scale = 0.0 if upload else 1.0
    for table in upload.tables if upload else ():
        if upload and table.stored_format != "raw":
            store_as = table.stored_format
            for chunk in upload.reader.chunks(table):
                sizes = np.abs(chunk.rows.view(np.float32))
                scale = max(scale, float(sizes.max(where=np.isfinite(sizes), initial=0)))
    return Tolerance.choose(options.atol, options.rtol, store_as, scale)


def check_lossy_rows(report: VerifyReport, reached: Reached, upload: Upload) -> None:
    """A tolerance wide enough for rounded rows can hide wrong ones, so the rows are judged too."""
    if not (report.passed and report.compared):
        return
    if all(table.stored_format == "raw" for table in upload.tables):
        return
    for table in upload.check(reached):
        if count := table.missing + table.differing:
            report.passed = False
            report.verdict = (
                f"table {table.name!r} has {counted(count, 'row')} in Redis that its stored format "
                f"cannot explain, such as {table.examples[0]}"
            )
            report.errors.append(report.verdict)

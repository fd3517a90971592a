"""`convert`: read, plan, rewrite, upload, write, verify, publish."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphedit import files
from graphedit.conversion import Conversion
from graphedit.errors import UsageError
from graphedit.options import Names, SampleOptions, split_names
from graphedit.original import Original
from graphedit.reports import ConvertReport, VerifyReport
from graphedit.runtime.library import op_library_path


def convert(
    saved_model_dir: files.Path,
    output_dir: files.Path,
    redis_url: str | None = None,
    redis_passwd: str = "",
    time_out: int = 1500,
    test_data_path: Any = None,
    verbose: bool = False,
    *,
    model_version: str | int | None = None,
    key_prefix: str = "",
    store: str | None = None,
    tags: Names = "serve",
    tables: Names = (),
    keep: Names = (),
    min_table_mb: float = 0,
    store_as: str | None = None,
    op_library: Names = (),
    base_version: str | int | None = None,
    skip_upload: bool = False,
    max_upload_mb_per_s: float | None = None,
    replica_wait_s: float = 60,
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
) -> ConvertReport:
    """Moves a SavedModel's tables to Redis and writes the small model to `output_dir`/<version>.

    The arguments are the command line's flags. `redis_url` defaults to 127.0.0.1:6379, or to the
    variable of `store`. Raises VerificationError, and publishes nothing, if an output differs.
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
    if skip_upload and base_version is not None:
        raise UsageError(
            "--skip_upload cannot be combined with --base_version, which compares rows in Redis"
        )
    if skip_upload and (synthetic or test_data_path is not None):
        raise UsageError(
            "--skip_upload leaves no rows to verify with. Run `graphedit verify` after `graphedit "
            "upload`"
        )
    op_library_path()
    files.checked(output_dir)
    original = Original(
        saved_model_dir,
        tags=tags,
        tables=tables,
        keep=keep,
        min_table_mb=min_table_mb,
        store_as=store_as,
        op_library=op_library,
    )
    conversion = Conversion(
        original,
        redis_url=redis_url,
        redis_passwd=redis_passwd,
        time_out=time_out,
        model_version=model_version,
        key_prefix=key_prefix,
        store=store,
        base_version=base_version,
        max_upload_mb_per_s=max_upload_mb_per_s,
        replica_wait_s=replica_wait_s,
    )
    with conversion.undoing_on_failure():
        # Whatever can be refused is refused before the upload.
        _ = conversion.rewritten
        sample = None if skip_upload else conversion.sample(options)
        output = conversion.open_output(output_dir)
        if not skip_upload:
            conversion.upload_rows()
        if verbose:
            conversion.write_graph_texts(output.folder)
        verification = conversion.save(output, options, sample)
    return _report(conversion, output.path, verification)


def _report(conversion: Conversion, path: str, verification: VerifyReport) -> ConvertReport:
    original, upload, keys = conversion.original, conversion.upload, conversion.keys
    tables = original.table_reports(keys)
    own_rows = [upload.own_rows(table) if upload else table.rows for table in original.plan.tables]
    return ConvertReport(
        version=keys.version,
        path=path,
        redis_url=conversion.address.url if upload else conversion.url,
        store=conversion.store,
        needs_password=bool(upload and conversion.address.password()),
        op_library=op_library_path(),
        tables=tables,
        bytes_before=original.folder.size() if original.folder else 0,
        bytes_after=conversion.bytes_written,
        keys_written=conversion.keys_written,
        redis_bytes=upload.expected_memory()
        if upload
        else sum(table.redis_bytes for table in tables),
        redis_bytes_saved=original.redis_bytes_saved(keys, own_rows),
        base_version=conversion.record.base_version if upload and upload.needs_base else None,
        uploaded=upload is not None,
        verification=verification,
        notices=list(conversion.notices),
    )

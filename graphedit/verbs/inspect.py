"""`inspect`: what a conversion would do, without Redis and without reading a table."""

from graphedit.core import files
from graphedit.core.names import VersionKeys, is_version
from graphedit.core.options import ModelOptions, Names, RedisOptions
from graphedit.core.reports import InspectReport
from graphedit.graph.analysis.trips import round_trips
from graphedit.graph.ir.signatures import served_names
from graphedit.savedmodel.shrink import shrunk_size
from graphedit.workflow.conversion import Destination, edit_model
from graphedit.workflow.export import (
    open_export,
    plan_export,
    redis_bytes,
    rows_of_plan,
    table_reports,
)


def inspect(
    saved_model_dir: files.Path,
    *,
    tags: Names = "serve",
    tables: Names = (),
    keep: Names = (),
    min_table_mb: float = 0,
    store_as: str | None = None,
    op_library: Names = (),
    model_version: str | int | None = None,
    key_prefix: str = "",
) -> InspectReport:
    """Each table's verdict, and the converted model's cost. The version sets the keys' length."""
    given = locals()
    export = open_export(saved_model_dir, ModelOptions.of(given))
    assert export.folder
    if model_version is None:
        model_version = export.default_version if is_version(export.default_version) else "1"
    plan, folder, keys = (
        plan_export(export),
        export.folder,
        VersionKeys(key_prefix, str(model_version)),
    )
    trips, bytes_after = dict.fromkeys(served_names(export.meta), (0, False)), folder.size()
    rows, uncollapsed = rows_of_plan(export, plan, keys), []
    if plan.tables:
        rewritten = edit_model(export, plan, Destination(keys, None, RedisOptions(), "")).rewritten
        trips, uncollapsed = round_trips(rewritten.model), rewritten.uncollapsed
        bytes_after = rewritten.meta.ByteSize() + folder.size(folder.other_files())
        if folder.checkpoint:
            bytes_after += shrunk_size(folder.checkpoint, rewritten.checkpoint)
    taken, saved = redis_bytes(rows)
    return InspectReport(
        tables=table_reports(plan, rows),
        round_trips={name: count for name, (count, _) in trips.items()},
        looping_signatures=[name for name, (_, loops) in trips.items() if loops],
        bytes_before=folder.size(),
        bytes_after=bytes_after,
        redis_bytes=taken,
        redis_bytes_saved=saved,
        notices=list(export.notices),
        uncollapsed=uncollapsed,
    )

"""`inspect`: what a conversion would do, without Redis and without reading a table."""

from __future__ import annotations

from graphedit import files
from graphedit.graph.merge import round_trips
from graphedit.graph.rewrite import rewrite
from graphedit.graph.signatures import served_names
from graphedit.options import Names
from graphedit.original import Original
from graphedit.reports import InspectReport
from graphedit.savedmodel.shrink import shrunk_size
from graphedit.store.keys import VersionKeys, is_version
from graphedit.store.upload import whole_placements
from graphedit.tables import Target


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
    original = Original(
        saved_model_dir,
        tags=tags,
        tables=tables,
        keep=keep,
        min_table_mb=min_table_mb,
        store_as=store_as,
        op_library=op_library,
    )
    assert original.folder
    if model_version is None:
        model_version = (
            original.default_version() if is_version(original.default_version()) else "1"
        )
    plan, folder, keys = original.plan, original.folder, VersionKeys(key_prefix, str(model_version))
    trips, bytes_after = dict.fromkeys(served_names(original.meta), (0, False)), folder.size()
    if plan.tables:
        placements = whole_placements(plan.tables, keys, plan.digest())
        rewritten = rewrite(plan, Target(keys.version, keys.stem, "", "", 1, placements))
        trips, bytes_after = (
            round_trips(rewritten.model),
            rewritten.meta.ByteSize() + folder.size(folder.other_files()),
        )
        if original.checkpoint:
            bytes_after += shrunk_size(original.checkpoint, rewritten.checkpoint)
        for notice in rewritten.notices:
            original.notices.add(notice)
    reports = original.table_reports(keys)
    return InspectReport(
        tables=reports,
        round_trips={name: count for name, (count, _) in trips.items()},
        looping_signatures=[name for name, (_, loops) in trips.items() if loops],
        bytes_before=folder.size(),
        bytes_after=bytes_after,
        redis_bytes=sum(report.redis_bytes for report in reports),
        redis_bytes_saved=original.redis_bytes_saved(keys, [table.rows for table in plan.tables]),
        notices=list(original.notices),
    )

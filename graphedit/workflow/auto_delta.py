"""`--delta`: choosing a base, or none."""

from __future__ import annotations

from graphedit.core import files
from graphedit.core.names import VersionKeys
from graphedit.graph.analysis.plan import Plan
from graphedit.savedmodel.output import OutputFolder
from graphedit.store.redis.client import Client
from graphedit.store.rows.delta import MOSTLY_CHANGED
from graphedit.store.rows.stored import UnusableBaseError, VersionRows
from graphedit.store.versions.bases import compared, root_base
from graphedit.store.versions.manifest import Manifest, all_manifests
from graphedit.workflow.export import OpenedExport, rows_of_plan


def earlier_base(client: Client, plan: Plan, claimed: Manifest) -> VersionKeys | None:
    """That of the run which claimed this version. If it shared no row, only the digest tells."""
    if claimed.base_version:
        return VersionKeys(claimed.key_prefix, claimed.base_version)
    bases = (m for m in all_manifests(client) if m.key_prefix == claimed.key_prefix)
    return next((m.keys for m in bases if plan.digest(m.digest) == claimed.digest), None)


def delta_if_it_pays(
    client: Client, export: OpenedExport, plan: Plan, keys: VersionKeys, output: OutputFolder | None
) -> tuple[VersionRows, Manifest] | None:
    notify = export.notices.add
    versions = [
        m
        for m in all_manifests(client)
        if m.counts and (m.key_prefix, m.layout) == (keys.key_prefix, plan.layout)
    ]
    # One that was rolled back has lost its folder, and should be free to go.
    kept = [m for m in versions if output and files.exists(files.join(output.folder, m.version))]
    if not versions:
        return None
    notices: list[str] = []
    try:
        base = root_base(client, (kept or versions)[-1].keys, plan.layout)
        rows = compared(client, rows_of_plan(export, plan, keys, base.digest), base, notices.append)
    except UnusableBaseError as error:
        notify(f"this version is uploaded whole, as a new base: {str(error).partition('. ')[0]}")
        return None
    own = sum(table.own_rows * table.row_bytes for table in rows.stored)
    whole = sum(table.shape[0] * table.row_bytes for table in rows.stored)
    if own > whole * MOSTLY_CHANGED or not rows.shared:
        notify(
            f"this version is uploaded whole, as a new base: a delta on version {base.version} "
            "would hold more than half of it"
        )
        return None
    for notice in notices:
        notify(notice)
    return rows, base

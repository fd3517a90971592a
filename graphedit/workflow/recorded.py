"""Works back from a converted model to its rows and its Redis."""

import dataclasses

from graphedit.core import files
from graphedit.core.errors import GraphEditError
from graphedit.core.names import VersionKeys
from graphedit.core.options import ModelOptions
from graphedit.graph.analysis.converted import base_key_prefixes, key_prefixes
from graphedit.graph.analysis.plan import Plan
from graphedit.savedmodel.folder import SavedModelFolder
from graphedit.savedmodel.listing import changed_rows
from graphedit.savedmodel.record import ConversionRecord
from graphedit.store.redis.client import Client
from graphedit.store.rows.renumber import renumbered
from graphedit.store.rows.stored import VersionRows, damaged_base
from graphedit.store.versions.bases import base_tables, on_base, partial_base, require_base
from graphedit.store.versions.manifest import Manifest
from graphedit.workflow.export import OpenedExport, open_export, plan_export, rows_of_plan


class OtherOriginalError(GraphEditError):
    """The export is not the one that the model was converted from."""


def plan_again(
    original: files.Path, converted: str, record: ConversionRecord, options: ModelOptions
) -> tuple[OpenedExport, Plan]:
    options = dataclasses.replace(
        options,
        tables=record.tables + record.vocabularies,
        store_as=record.store_as,
        layout=record.layout,
    )
    export = open_export(original, options)
    mismatch = f"{export.where} is not the model that {converted} was converted from"
    try:
        plan = plan_export(export)
    except GraphEditError as error:
        raise OtherOriginalError(f"{mismatch}: {error}") from error
    if plan.digest(record.base_digest or "") != record.digest:
        raise OtherOriginalError(f"{mismatch}: its tables hold other values. Pass that very export")
    return export, plan


def recorded_rows(
    client: Client,
    export: OpenedExport,
    plan: Plan,
    converted: SavedModelFolder,
    record: ConversionRecord,
) -> tuple[VersionRows, Manifest | None]:
    """The rows as that conversion placed them, and the base if any of them are there."""
    keys, changes = VersionKeys(record.key_prefix, record.version), changed_rows(converted.path)
    rows = rows_of_plan(export, plan, keys, record.base_digest)
    if not (changes and record.base_version):
        return rows, None
    base_keys, base = VersionKeys(record.key_prefix, record.base_version), None
    if rows.layout.mends_single_rows:  # Then this export holds all that it needs of its base.
        ids = {n: int(p.split("_")[-2]) for n, p in base_key_prefixes(converted.meta).items()}
        tables = [dataclasses.replace(t, id=ids[t.name]) for t in rows.stored if t.name in ids]
        base = partial_base(client, base_keys, record.base_digest or "", tables, record.layout)
    base = base or require_base(client, base_keys, record.base_digest)
    rows = on_base(renumbered(client, rows, base_tables(rows, base), changes)[0], base, changes)
    if key_prefixes(converted.meta) - {at.own.key_prefix for at in rows.placements.values()}:
        table = next(table for table in rows.tables if table.index)
        raise damaged_base(client, table, rows.layout.locate(base.keys, "", base.tables[0]))
    return rows, base

"""The model that is to be converted: opened, planned and described."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from graphedit import files
from graphedit.errors import GraphEditError
from graphedit.graph.converted import looked_up_tables
from graphedit.graph.plan import Plan, make_plan
from graphedit.graph.selection import Selection
from graphedit.options import (
    STORED_FORMATS,
    Names,
    as_list,
    require_choice,
    require_range,
    split_names,
)
from graphedit.progress import Notices
from graphedit.reports import TableReport
from graphedit.runtime.library import load_custom_ops
from graphedit.savedmodel.folder import Folder
from graphedit.savedmodel.rows import ModelRows
from graphedit.store.keys import VersionKeys
from graphedit.store.memory import expected_bytes
from graphedit.text import listed


class Original:
    def __init__(
        self,
        saved_model_dir: files.Path | None,
        *,
        tags: Names = "serve",
        tables: Names = (),
        keep: Names = (),
        min_table_mb: float = 0,
        store_as: str | None = None,
        op_library: Names = (),
        meta: MetaGraphDef | None = None,
    ) -> None:
        require_range("min_table_mb", min_table_mb, 0)
        require_choice("store_as", store_as, STORED_FORMATS)
        self.tags, self.custom_ops, self.store_as = split_names(tags), as_list(op_library), store_as
        self.notices = Notices()
        load_custom_ops(self.custom_ops)
        self.folder = None if saved_model_dir is None else Folder(saved_model_dir, self.tags)
        self.meta: MetaGraphDef = self.folder.meta if self.folder and meta is None else meta
        self.where = self.folder.path if self.folder else "the meta graph"
        if looked_up_tables(self.meta):
            raise GraphEditError(
                f"{self.where} is already converted: its tables are in Redis. Pass the original "
                "export"
            )
        if self.folder and self.folder.other_tags:
            self.notices.add(
                f"the meta graphs tagged {listed(self.folder.other_tags)} are left out"
            )
        self.checkpoint = self.folder.checkpoint if self.folder else None
        self.rows = ModelRows(self.checkpoint)
        self._selection = Selection(as_list(tables), as_list(keep), min_table_mb)
        self._plan: Plan | None = None

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            self._plan = make_plan(self.meta, self.checkpoint, self._selection, self.store_as)
            raw = [table.name for table in self._plan.tables if table.stored_format == "raw"]
            if self.store_as and raw:
                self.notices.add(
                    f"stored unchanged, as they are not float32 or would not shrink: {listed(raw)}"
                )
        return self._plan

    def default_version(self) -> str:
        return self.meta.meta_info_def.meta_graph_version or (
            self.folder.name if self.folder else ""
        )

    def require_tables(self) -> None:
        if self.plan.tables:
            return
        reasons = "; ".join(f"{c.name!r} stays: {c.reason}" for c in self.plan.candidates[:5])
        raise GraphEditError(
            f"{self.where} has no table to move: "
            f"{reasons or 'its signatures look up no embedding table'}. Serve it as it is; "
            "`graphedit inspect` shows each table's verdict"
        )

    def table_reports(self, keys: VersionKeys) -> list[TableReport]:
        reports = []
        for c in self.plan.candidates:
            report = TableReport(
                c.name, None, list(c.shape), c.dtype.name, c.size, c.lookups, not c.reason, c.reason
            )
            if table := self.plan.moved.get(c.group):
                report.id, report.stored_format = table.id, table.stored_format
                report.redis_bytes = expected_bytes(table, keys)
            reports.append(report)
        return reports

    def redis_bytes_saved(self, keys: VersionKeys, own_rows: Sequence[int]) -> int:
        """By `store_as`, when each table stores this many rows."""
        return sum(
            (
                expected_bytes(dataclasses.replace(t, stored_format="raw"), keys)
                - expected_bytes(t, keys)
            )
            * rows
            // t.rows
            for t, rows in zip(self.plan.tables, own_rows, strict=True)
        )

"""The middle steps: editing the graph for a version, and uploading that version's rows."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from graphedit.core.errors import GraphEditError, UsageError
from graphedit.core.formats import RAW
from graphedit.core.names import VersionKeys
from graphedit.core.options import RedisOptions, VersionOptions
from graphedit.core.progress import Notices
from graphedit.core.tables import Target
from graphedit.graph.analysis.plan import Plan
from graphedit.graph.passes.rewrite import Rewritten, rewrite
from graphedit.savedmodel.folder import SavedModelFolder, fingerprint, has_graph
from graphedit.savedmodel.output import OutputFolder
from graphedit.savedmodel.record import ConversionRecord, read_record
from graphedit.store.redis.address import Address, variable_stem
from graphedit.store.redis.client import Client
from graphedit.store.rows.stored import UnusableBaseError, VersionRows
from graphedit.store.versions.bases import root_base
from graphedit.store.versions.claim import Claim
from graphedit.store.versions.manifest import read_version
from graphedit.store.versions.publish import new_claim, upload_version
from graphedit.workflow.auto_delta import delta_if_it_pays, earlier_base
from graphedit.workflow.export import OpenedExport, rows_of_plan
from graphedit.workflow.recorded import recorded_rows


@dataclass(frozen=True)
class Destination:
    """The version that a conversion makes, and the Redis that it goes to."""

    keys: VersionKeys
    base_keys: VersionKeys | None
    redis: RedisOptions
    url: str  # As the model records it. Empty for a named store, which needs no address yet.
    chooses_base: bool = False

    @property
    def may_be_delta(self) -> bool:
        return self.chooses_base or self.base_keys is not None


@dataclass(frozen=True)
class EditedModel:
    """The converted graph, in memory."""

    export: OpenedExport
    plan: Plan
    destination: Destination
    rows: VersionRows
    rewritten: Rewritten
    base_version: str | None = None
    base_digest: str | None = None


@dataclass(frozen=True)
class UploadedModel:
    """An edited model whose rows the op can read, under a claim that is not yet published."""

    edited: EditedModel
    claim: Claim
    keys_written: int


def choose_destination(
    export: OpenedExport, version: VersionOptions, redis: RedisOptions
) -> Destination:
    variable_stem(redis.store)
    url = "" if redis.store else Address.of(redis).url
    name = export.default_version if version.model_version is None else version.model_version
    keys, base = VersionKeys(version.key_prefix, name), version.base_version
    if base == name:
        raise UsageError(f"--base_version {name} is this version itself. Pass an earlier one")
    if not name.isdigit():
        export.notices.add(
            f"version {name!r} is not a number, so TensorFlow Serving will skip its folder"
        )
    base_keys = None if base is None else VersionKeys(keys.key_prefix, base)
    return Destination(keys, base_keys, redis, url, version.delta)


def edit_model(export: OpenedExport, plan: Plan, destination: Destination) -> EditedModel:
    """Needs no Redis. A delta is edited again once its changed rows are known."""
    if not plan.tables:
        reasons = "; ".join(
            f"{c.name!r} stays: {c.reason}" for c in [*plan.candidates, *plan.vocabularies][:5]
        )
        raise GraphEditError(
            f"{export.where} has no table to move: "
            f"{reasons or 'its signatures look up no embedding table'}. Serve it as it is; "
            "`graphedit inspect` shows each table's verdict"
        )
    rows = rows_of_plan(export, plan, destination.keys)
    return EditedModel(export, plan, destination, rows, _rewrite(export, plan, destination, rows))


def _rewrite(export: OpenedExport, plan: Plan, to: Destination, rows: VersionRows) -> Rewritten:
    redis, keys = to.redis, to.keys
    timeout = int(redis.time_out or 1)
    target = Target(keys.version, keys.stem, to.url, redis.store or "", timeout, rows.placements)
    rewritten = rewrite(plan, target)
    for notice in rewritten.notices:
        export.notices.add(notice)
    return rewritten


def record_of(edited: EditedModel) -> ConversionRecord:
    export, to = edited.export, edited.destination
    lossy = any(table.stored_format != RAW for table in edited.rows.tables)
    return ConversionRecord(
        version=to.keys.version,
        key_prefix=to.keys.key_prefix,
        digest=edited.rows.digest,
        source=fingerprint(export.meta, export.folder),
        url=to.url,
        store=to.redis.store or "",
        timeout_ms=int(to.redis.time_out or 1),
        tables=[table.name for table in edited.plan.embeddings],
        store_as=export.options.store_as if lossy else None,
        base_version=edited.base_version,
        base_digest=edited.base_digest,
        layout=edited.plan.layout,
        vocabularies=[c.name for c in edited.plan.vocabularies if not c.reason],
    )


def upload_model(edited: EditedModel, output: OutputFolder | None = None) -> UploadedModel:
    """`output` is checked first. If it holds this very delta, that choice of rows stands."""
    export, plan, to = edited.export, edited.plan, edited.destination
    if any(not part.constant for table in plan.tables for part in table.parts):
        export.rows.require_checkpoint()
    earlier = read_record(output.path) if output and has_graph(output.path) else None
    if output and not to.may_be_delta:
        output.holds(record_of(edited))
    with Client.of(to.redis) as client:
        base, base_keys, repeated = None, to.base_keys, False
        if output and earlier and earlier.base_version and to.may_be_delta:
            rows = rows_of_plan(export, plan, to.keys, earlier.base_digest)
            output.holds(record_of(_with(edited, rows, earlier.base_version, earlier.base_digest)))
            folder, repeated = SavedModelFolder(output.path, export.options.tags), True
            rows, base = recorded_rows(client, export, plan, folder, earlier)
            edited, base_keys = _with(edited, rows, earlier.base_version, earlier.base_digest), None
        elif to.chooses_base and not earlier:
            if claimed := read_version(client, to.keys):
                base_keys = earlier_base(client, plan, claimed)
            elif delta := delta_if_it_pays(client, export, plan, to.keys, output):
                rows, base = delta
                edited = _with(edited, rows, base.version, base.digest)
        if base_keys:
            try:
                base = root_base(client, base_keys, plan.layout)
            except UnusableBaseError as error:
                again = f". Or run {to.keys.drop_command(client.address.url)} to start afresh"
                raise UnusableBaseError(f"{error}{again * to.chooses_base}") from None
            rows = rows_of_plan(export, plan, to.keys, base.digest)
            edited = _with(edited, rows, base.version, base.digest)
        if output and to.may_be_delta:
            output.holds(record_of(edited))
        claim = new_claim(client, edited.rows, base, time.time())
        with undoing(claim, export.notices):
            steps = {"compare": base_keys is not None, "mend_base": repeated}
            rows, written = upload_version(
                claim, edited.rows, base, to.redis, export.notices.add, **steps
            )
            if edited.base_version:
                rewritten = _rewrite(export, plan, to, rows)
                edited = dataclasses.replace(edited, rows=rows, rewritten=rewritten)
    return UploadedModel(edited, claim, written)


def _with(
    edited: EditedModel, rows: VersionRows, base: str | None, digest: str | None
) -> EditedModel:
    return dataclasses.replace(edited, rows=rows, base_version=base, base_digest=digest)


@contextlib.contextmanager
def undoing(
    claim: Claim, notices: Notices, has_appeared: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """Gives the claim up on any failure, Ctrl-C included, unless a server may load the model."""
    try:
        with claim.client:
            yield
    except BaseException:
        with claim.client:
            if not has_appeared() and not claim.abandon():
                notices.add(
                    "rows of this run may be left in Redis. Running it again resumes; "
                    f"{claim.manifest.keys.drop_command(claim.client.address.url)} removes them"
                )
        raise

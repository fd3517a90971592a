"""The last steps: writing the model under another name, verifying it as reloaded, renaming it."""

import contextlib
import dataclasses
from dataclasses import dataclass

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from graphedit.core import files
from graphedit.core.errors import GraphEditError, VerificationError
from graphedit.core.inputs import Sample
from graphedit.core.options import SampleOptions
from graphedit.core.progress import log
from graphedit.core.reports import VerifyReport
from graphedit.graph.analysis.converted import feeding_vocabularies
from graphedit.graph.analysis.describe import describe_signatures, graph_text
from graphedit.graph.analysis.vocabularies import known_keys
from graphedit.runtime.verification import VerificationJob
from graphedit.savedmodel.keras_settings import KERAS_FILE, without_layers
from graphedit.savedmodel.listing import LISTING_FILE, listing_bytes
from graphedit.savedmodel.output import ID_FILE, OutputFolder
from graphedit.savedmodel.record import CHECKPOINT, GRAPH_FILE, RECORD_FILE, ConversionRecord
from graphedit.savedmodel.shrink import write_shrunk
from graphedit.store.redis.client import Client
from graphedit.workflow.conversion import EditedModel, UploadedModel, record_of, undoing
from graphedit.workflow.reference import choose_reference, reference_fields
from graphedit.workflow.verification import (
    check_rows_instead,
    prepare_sample,
    run_verification,
    tolerance_for,
)


@dataclass(frozen=True)
class PublishedModel:
    """A version's folder, in its place."""

    path: str
    size: int
    verification: VerifyReport


def open_output(edited: EditedModel, output_dir: files.Path) -> OutputFolder:
    source = edited.export.folder
    output = OutputFolder(output_dir, edited.rows.keys.version, source.path if source else None)
    output.require_writable()
    return output


def sample_for(edited: EditedModel, options: SampleOptions) -> Sample | None:
    export, plan = edited.export, edited.plan
    if not export.folder:
        return None
    specs, rows = describe_signatures(plan.trace.model), [c.shape[0] for c in plan.candidates]
    known = known_keys(plan.trace, plan.origins, plan.surveys) if options.synthetic else {}
    if sample := prepare_sample(options, specs, export.folder, rows, known, export.notices.add):
        choose_reference(export, lambda: plan, options)  # To refuse before the upload.
    return sample


def write_graph_texts(edited: EditedModel, folder: str) -> None:
    for name, meta in (("before", edited.export.meta), ("after", edited.rewritten.meta)):
        files.write(files.join(folder, f"graph_{name}.pbtxt"), graph_text(meta).encode())


def publish_model(
    model: EditedModel | UploadedModel,
    output: OutputFolder,
    options: SampleOptions,
    sample: Sample | None,
    op_path: str | None = None,
    write_texts: bool = False,
) -> PublishedModel:
    """A model that is not uploaded is only loaded. A failure undoes the upload."""
    edited, claim = (
        (model.edited, model.claim) if isinstance(model, UploadedModel) else (model, None)
    )
    ids = "".join(f"{table.name}\t{table.id}\n" for table in edited.plan.embeddings).encode()
    renamed: list[ConversionRecord] = []

    def has_appeared() -> bool:
        with contextlib.suppress(GraphEditError):
            return any(map(output.holds, renamed))
        return False

    guard = (
        undoing(claim, edited.export.notices, has_appeared) if claim else contextlib.nullcontext()
    )
    with guard, output.staging() as staged:
        record = record_of(edited)
        path = output.path if output.holds(record) and files.is_local(output.path) else staged
        if write_texts:
            write_graph_texts(edited, output.folder)
        write_model(edited, record, ids, staged)
        size = sum(files.size(files.join(staged, name)) for name in files.walk(staged))
        report = verify_model(
            edited, claim.client if claim else None, path, options, sample, op_path
        )
        if not report.passed:
            raise VerificationError(report)
        if claim:
            claim.confirm()
        output.write_id_file(ids)
        renamed.append(record)
        output.publish(staged, record)
        if claim:
            claim.mark_published()
    return PublishedModel(output.path, size, report)


def write_model(edited: EditedModel, record: ConversionRecord, ids: bytes, folder: str) -> None:
    export, rewritten = edited.export, edited.rewritten
    for name in export.folder.other_files(rewritten.unneeded_files) if export.folder else ():
        path = files.join(export.where, name)
        content = (
            without_layers(path, edited.plan.owners()) if name == KERAS_FILE else files.blocks(path)
        )
        files.write(files.join(folder, name), content)
    if export.meta.saver_def.restore_op_name:
        prefix = files.join(folder, CHECKPOINT)
        write_shrunk(export.rows.require_checkpoint(), rewritten.checkpoint, prefix)
    model = SavedModel(saved_model_schema_version=1, meta_graphs=[rewritten.meta])
    tags = model.meta_graphs[0].meta_info_def.tags
    tags[:] = list(tags) or export.options.tags
    files.write(files.join(folder, "assets", ID_FILE), ids)
    feeding = feeding_vocabularies(rewritten.model)
    tables = [
        dataclasses.replace(t, vocabulary=feeding.get(t.stored.name)) for t in edited.rows.listed
    ]
    files.write(files.join(folder, LISTING_FILE), listing_bytes(record.digest, tables))
    files.write(files.join(folder, RECORD_FILE), record.to_bytes())
    files.write(files.join(folder, GRAPH_FILE), model.SerializeToString(deterministic=True))


def verify_model(
    edited: EditedModel,
    client: Client | None,
    converted: str,
    options: SampleOptions,
    sample: Sample | None,
    op_path: str | None,
) -> VerifyReport:
    log.info("verifying in a separate process")
    export, rows = edited.export, edited.rows if client and sample else None
    environment = {**(client.address.environment() if client else {}), "GRAPHEDIT_TIMEOUT_MS": ""}
    with reference_fields(export if sample else None, lambda: edited.plan, options) as reference:
        job = VerificationJob(
            **reference,
            converted=converted,
            tags=list(export.meta.meta_info_def.tags) or export.options.tags,
            tables=[table.name for table in edited.plan.embeddings],
            sample=sample,
            tolerance=tolerance_for(options, rows),
            reaches_redis=client is not None,
            op_library=op_path,
            custom_ops=export.options.op_library,
        )
        report = run_verification(job, environment, rows, client)
    if client and not export.is_loadable:
        check_rows_instead(report, edited.rows, client)
    return report

"""The steps of one conversion. `convert` takes them in order; `MetaGraphEditor` offers each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from graphedit import files
from graphedit.errors import GraphEditError, UsageError, VerificationError
from graphedit.graph.converted import changed_rows
from graphedit.graph.describe import describe_signatures, graph_text
from graphedit.graph.rewrite import Rewritten, rewrite
from graphedit.inputs import Sample
from graphedit.options import (
    SampleOptions,
    require_replica_wait,
    require_time_out,
    require_upload_rate,
)
from graphedit.original import Original
from graphedit.progress import log
from graphedit.reports import VerifyReport
from graphedit.runtime.child import run_in_child
from graphedit.runtime.trial import Trial
from graphedit.savedmodel.folder import CHECKPOINT, GRAPH_FILE, Folder, fingerprint, has_graph
from graphedit.savedmodel.output import ID_FILE, Output
from graphedit.savedmodel.record import RECORD_FILE, Record, read_record
from graphedit.savedmodel.shrink import write_shrunk
from graphedit.store.address import Address, variable_stem
from graphedit.store.client import Client
from graphedit.store.delta import require_base, root_base
from graphedit.store.keys import VersionKeys
from graphedit.store.manifest import Manifest
from graphedit.store.upload import Upload, whole_placements
from graphedit.tables import Bytes, Target
from graphedit.verification import check_lossy_rows, prepare_sample, tolerance_for


class Conversion:
    def __init__(
        self,
        original: Original,
        *,
        redis_url: str | None,
        redis_passwd: str,
        time_out: int,
        model_version: str | int | None,
        key_prefix: str,
        store: str | None,
        base_version: str | int | None,
        max_upload_mb_per_s: float | None,
        replica_wait_s: float,
        op_path: str | None = None,
    ) -> None:
        require_time_out(time_out)
        require_upload_rate(max_upload_mb_per_s)
        require_replica_wait(replica_wait_s)
        variable_stem(store)
        self._replica_wait_s = replica_wait_s
        self.original, self.notices = original, original.notices
        self._login, self.store = (redis_url, redis_passwd, store), store
        self._time_out, self._rate, self._op_path = int(time_out), max_upload_mb_per_s, op_path
        # A model for a named store can be written where the store has no address yet.
        self.url = "" if store else self.address.url
        version = original.default_version() if model_version is None else str(model_version)
        self.keys = VersionKeys(key_prefix, version)
        self._base_keys = (
            None if base_version is None else VersionKeys(key_prefix, str(base_version))
        )
        if self._base_keys == self.keys:
            raise UsageError(
                f"--base_version {version} is this version itself. Pass an earlier one"
            )
        if not version.isdigit():
            self.notices.add(
                f"version {version!r} is not a number, so TensorFlow Serving will skip its folder"
            )
        self.upload: Upload | None = None
        self._undone = False
        self.keys_written = self.bytes_written = 0
        self._publishing_to: Output | None = None
        # From the folder of an earlier run of this very delta, whose choice of rows stands.
        self._earlier: Record | None = None
        self._earlier_changes: dict[str, Bytes] = {}

    @functools.cached_property
    def address(self) -> Address:
        return Address.resolve(*self._login)

    @functools.cached_property
    def client(self) -> Client:
        return Client(self.address, self._time_out)

    @functools.cached_property
    def base(self) -> Manifest | None:
        if not (earlier := self._earlier):
            return root_base(self.client, self._base_keys) if self._base_keys else None
        keys = VersionKeys(self.keys.key_prefix, earlier.base_version or "")
        return (
            require_base(self.client, keys, earlier.base_digest) if self._earlier_changes else None
        )

    def disconnect(self) -> None:
        if "client" in self.__dict__:
            self.client.servers.close()

    @property
    def _base_identity(self) -> tuple[str | None, str | None]:
        if self._earlier:
            return self._earlier.base_version, self._earlier.base_digest
        return (self.base.version, self.base.digest) if self.base else (None, None)

    @property
    def _digest(self) -> str:
        return self.original.plan.digest(self._base_identity[1] or "")

    @functools.cached_property
    def rewritten(self) -> Rewritten:
        """Needs no Redis. A delta's upload makes it anew, once the changed rows are known."""
        self.original.require_tables()
        plan = self.original.plan
        placements = (
            self.upload.placements
            if self.upload
            else whole_placements(plan.tables, self.keys, plan.digest())
        )
        target = Target(
            self.keys.version,
            self.keys.stem,
            self.url,
            self.store or "",
            self._time_out,
            placements,
        )
        rewritten = rewrite(plan, target)
        for notice in rewritten.notices:
            self.notices.add(notice)
        return rewritten

    @functools.cached_property
    def record(self) -> Record:
        original, (base_version, base_digest) = self.original, self._base_identity
        return Record(
            version=self.keys.version,
            key_prefix=self.keys.key_prefix,
            digest=self._digest,
            source=fingerprint(original.meta, original.folder),
            url=self.url,
            store=self.store or "",
            timeout_ms=self._time_out,
            tables=[table.name for table in original.plan.tables],
            store_as=original.store_as
            if any(t.stored_format != "raw" for t in original.plan.tables)
            else None,
            base_version=base_version,
            base_digest=base_digest,
        )

    @contextlib.contextmanager
    def undoing_on_failure(self) -> Iterator[None]:
        """Ctrl-C counts as a failure too."""
        try:
            yield
        except BaseException:
            # Once the folder is there a server may load it, so its rows must stay.
            if self.upload and not self._has_appeared() and not self.upload.claim.abandon():
                self.notices.add(
                    "rows of this run may be left in Redis. Running it again resumes; "
                    f"{self.keys.drop_command(self.address.url)} removes them"
                )
            self._undone, self.upload = self._undone or self.upload is not None, None
            raise
        finally:
            self.disconnect()

    def _has_appeared(self) -> bool:
        with contextlib.suppress(GraphEditError):
            return self._publishing_to is not None and self._publishing_to.holds(self.record)
        return False

    def upload_rows(self) -> int:
        self.original.require_tables()
        tables, digest = self.original.plan.tables, self._digest
        if any(not part.constant for table in tables for part in table.parts):
            self.original.rows.require_checkpoint()
        self.upload = Upload(
            self.client,
            self.keys,
            digest,
            tables,
            self.original.rows,
            self.notices.add,
            self.base,
            self._rate,
            self._replica_wait_s,
        )
        self.upload.use_changes(self._earlier_changes)
        self.keys_written = self.upload.run(compare_with_base=not self._earlier)
        if self.base:
            self.__dict__.pop("rewritten", None)
        return self.keys_written

    def open_output(self, output_dir: files.Path) -> Output:
        source = self.original.folder
        output = Output(output_dir, self.keys.version, source.path if source else None)
        earlier = read_record(output.path) if self._base_keys and not self.upload else None
        if earlier and earlier.base_version and has_graph(output.path):
            self._earlier = earlier
            self._earlier_changes = changed_rows(Folder(output.path, self.original.tags).meta)
        output.holds(self.record)
        output.require_writable()
        return output

    def sample(self, options: SampleOptions) -> Sample | None:
        original = self.original
        if not original.folder:
            return None
        specs = describe_signatures(original.plan.trace.model)
        rows = [candidate.shape[0] for candidate in original.plan.candidates]
        return prepare_sample(options, specs, original.folder, rows, self.notices.add)

    def write_graph_texts(self, folder: str) -> None:
        for name, meta in (("before", self.original.meta), ("after", self.rewritten.meta)):
            text = graph_text(meta)
            files.write(files.join(folder, f"graph_{name}.pbtxt"), text.encode())

    def save(self, output: Output, options: SampleOptions, sample: Sample | None) -> VerifyReport:
        """Writes the model under another name, verifies it as reloaded, and renames it."""
        if self._undone and not self.upload:
            raise GraphEditError(
                f"the upload of version {self.keys.version} was undone when an earlier step "
                "failed, so its rows may be gone. Call upload() again before save()"
            )
        if self._base_keys and not self.upload:
            raise GraphEditError(
                "a delta records which rows changed, so call upload() before save()"
            )
        ids = "".join(f"{table.name}\t{table.id}\n" for table in self.original.plan.tables).encode()
        with output.staging() as staged:
            self._write(staged, ids)
            self.bytes_written = sum(files.size(files.join(staged, n)) for n in files.walk(staged))
            report = self._verify(
                output.path
                if output.holds(self.record) and files.is_local(output.path)
                else staged,
                options,
                sample,
            )
            if not report.passed:
                raise VerificationError(report)
            if self.upload:
                self.upload.claim.confirm()
            output.write_id_file(ids)
            self._publishing_to = output
            output.publish(staged, self.record)
        if self.upload:
            self.upload.claim.mark_published()
        return report

    def _write(self, staged: str, ids: bytes) -> None:
        original, rewritten = self.original, self.rewritten
        for name in original.folder.other_files() if original.folder else ():
            files.write(files.join(staged, name), files.blocks(files.join(original.where, name)))
        if original.meta.saver_def.restore_op_name:
            write_shrunk(
                original.rows.require_checkpoint(),
                rewritten.checkpoint,
                files.join(staged, CHECKPOINT),
            )
        model = SavedModel(saved_model_schema_version=1, meta_graphs=[rewritten.meta])
        tags = model.meta_graphs[0].meta_info_def.tags
        tags[:] = list(tags) or original.tags
        files.write(files.join(staged, "assets", ID_FILE), ids)
        files.write(files.join(staged, RECORD_FILE), self.record.to_bytes())
        files.write(files.join(staged, GRAPH_FILE), model.SerializeToString(deterministic=True))

    def _verify(
        self, converted: str, options: SampleOptions, sample: Sample | None
    ) -> VerifyReport:
        log.info("verifying in a separate process")
        original = self.original
        trial = Trial(
            original=None if options.smoke_only else original.where,
            converted=converted,
            tags=list(original.meta.meta_info_def.tags) or original.tags,
            tables=self.record.tables,
            sample=sample,
            tolerance=tolerance_for(options, self.upload if sample else None),
            reaches_redis=self.upload is not None,
            op_library=self._op_path,
            custom_ops=original.custom_ops,
        )
        environment = self.address.environment() if self.upload else {}
        report, reached = run_in_child(trial, {**environment, "GRAPHEDIT_TIMEOUT_MS": ""})
        if self.upload:
            check_lossy_rows(report, reached, self.upload)
        return report

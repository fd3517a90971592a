"""`MetaGraphEditor`: a conversion, one step at a time."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef

from graphedit.core import files
from graphedit.core.errors import GraphEditError, UsageError
from graphedit.core.options import ModelOptions, Names, RedisOptions, SampleOptions, VersionOptions
from graphedit.graph.analysis.plan import Plan
from graphedit.graph.ir.signatures import default_name
from graphedit.workflow.conversion import (
    EditedModel,
    UploadedModel,
    choose_destination,
    edit_model,
    record_of,
    upload_model,
)
from graphedit.workflow.export import open_export, plan_export
from graphedit.workflow.publish import open_output, publish_model, sample_for, write_graph_texts


class MetaGraphEditor:
    """Call `edit_graph()`, which needs no Redis, then `upload()`, then `save(output_dir)`.

    It changes neither its arguments nor TensorFlow's global state. `meta_graph_def` takes the place
    of the folder's meta graph. Without a folder it can be edited, but only a frozen graph can also
    be uploaded and saved. `redis_timeout` is `time_out`; the other keywords are those of `convert`.
    """

    def __init__(
        self,
        lookup_lib_path: files.Path | None = None,
        saved_model_dir: files.Path | None = None,
        redis_url: str | None = None,
        redis_passwd: str = "",
        redis_timeout: int = 1500,
        *,
        meta_graph_def: MetaGraphDef | None = None,
        debug_dir: files.Path = "",
        model_version: str | int | None = None,
        key_prefix: str = "",
        store: str | None = None,
        tags: Names = "serve",
        tables: Names = (),
        keep: Names = (),
        min_table_mb: float = 0,
        store_as: str | None = None,
        layout: str = "keys",
        min_vocabulary: int = 50_000,
        op_library: Names = (),
        base_version: str | int | None = None,
        delta: bool = False,
        max_upload_mb_per_s: float | None = None,
        replica_wait_s: float = 60,
    ) -> None:
        if not saved_model_dir and meta_graph_def is None:
            raise UsageError("MetaGraphEditor needs saved_model_dir or meta_graph_def")
        if lookup_lib_path and not os.path.isfile(lookup_lib_path):
            raise GraphEditError(
                f"lookup_lib_path {lookup_lib_path} does not exist. Pass None for the installed op"
            )
        given = {**locals(), "time_out": redis_timeout}
        self._export = open_export(saved_model_dir or None, ModelOptions.of(given), meta_graph_def)
        if model_version is None and not self._export.default_version:
            given["model_version"] = "1"
        options = VersionOptions.of(given), RedisOptions.of(given)
        self._destination = choose_destination(self._export, *options)
        self._op_path = os.fspath(lookup_lib_path) if lookup_lib_path else None
        self._debug_dir = debug_dir and files.checked(debug_dir)
        # The latest step's result. After an upload that was undone, the failure that undid it.
        self._edited: EditedModel | None = None
        self._uploaded: UploadedModel | BaseException | None = None

    @functools.cached_property
    def _plan(self) -> Plan:
        return plan_export(self._export)

    def _edit(self) -> EditedModel:
        if not self._edited:
            self._edited = edit_model(self._export, self._plan, self._destination)
            if self._debug_dir:
                write_graph_texts(self._edited, self._debug_dir)
        return self._uploaded.edited if isinstance(self._uploaded, UploadedModel) else self._edited

    def edit_graph(self) -> None:
        """Replaces the lookups. Raises GraphEditError if no table can move."""
        self._edit()

    def upload(self) -> int:
        """Writes the rows to Redis, and returns the number of keys written."""
        self._uploaded = None
        edited = self._edit()
        with self._remembering_failure():
            self._uploaded = uploaded = upload_model(edited)
        return uploaded.keys_written

    def save(
        self,
        output_dir: files.Path,
        test_data_path: Any = None,
        *,
        input_map: Mapping[str, str] | None = None,
        input_default: Mapping[str, Any] | None = None,
        columns: Names = (),
        separator: str | None = None,
        encoding: str = "utf-8",
        reference: str = "auto",
    ) -> str:
        """Verifies the model and publishes it as `output_dir`/<version>, which it returns.

        Before `upload()` it is written unverified. If verification fails, the upload is undone.
        The keywords are those of `verify`.
        """
        options = SampleOptions.of(locals())
        edited, uploaded = self._edit(), self._uploaded
        if isinstance(uploaded, BaseException):
            raise GraphEditError(
                f"the upload of version {self.meta_graph_version} was undone when an earlier step "
                "failed, so its rows may be gone. Call upload() again before save()"
            ) from uploaded
        if test_data_path is not None and not (uploaded and self._export.folder):
            raise UsageError("comparing outputs needs saved_model_dir, and upload() before save()")
        if self._destination.may_be_delta and not uploaded:
            raise GraphEditError(
                "a delta records which rows changed, so call upload() before save()"
            )
        (output := open_output(edited, output_dir)).holds(record_of(edited))
        sample = sample_for(edited, options) if uploaded else None
        with self._remembering_failure() if uploaded else contextlib.nullcontext():
            published = publish_model(uploaded or edited, output, options, sample, self._op_path)
        if not uploaded:
            self._export.notices.add(f"{output.path} is {published.verification.verdict}")
        return output.path

    @contextlib.contextmanager
    def _remembering_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as failure:
            self._uploaded = failure
            raise

    @property
    def meta_graph_def(self) -> MetaGraphDef:
        """The original until `edit_graph()`, and the edited one from then on."""
        return self._edit().rewritten.meta if self._edited else self._export.meta

    @property
    def graph_def(self) -> GraphDef:
        return self.meta_graph_def.graph_def

    @property
    def signature_def(self) -> SignatureDef | None:
        """`serving_default`, or else the first signature by name."""
        name = default_name(self.meta_graph_def)
        return self.meta_graph_def.signature_def[name] if name else None

    @property
    def meta_graph_version(self) -> str:
        return self._destination.keys.version

    @property
    def embed_name_to_ids(self) -> dict[str, int]:
        return {table.name: table.id for table in self._plan.embeddings}

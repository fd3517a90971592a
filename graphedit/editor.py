"""`MetaGraphEditor`: a conversion, one step at a time."""

from __future__ import annotations

import os
from typing import Any

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef

from graphedit import files
from graphedit.conversion import Conversion
from graphedit.errors import GraphEditError, UsageError
from graphedit.graph.signatures import default_name
from graphedit.options import Names, SampleOptions
from graphedit.original import Original


class MetaGraphEditor:
    """Call `edit_graph()`, which needs no Redis, then `upload()`, then `save(output_dir)`.

    It changes neither its arguments nor TensorFlow's global state. `meta_graph_def` takes the place
    of the folder's meta graph. Without a folder it can be edited, but only a frozen graph can also
    be uploaded and saved.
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
        op_library: Names = (),
        base_version: str | int | None = None,
        max_upload_mb_per_s: float | None = None,
        replica_wait_s: float = 60,
    ) -> None:
        if not saved_model_dir and meta_graph_def is None:
            raise UsageError("MetaGraphEditor needs saved_model_dir or meta_graph_def")
        if lookup_lib_path and not os.path.isfile(lookup_lib_path):
            raise GraphEditError(
                f"lookup_lib_path {lookup_lib_path} does not exist. Pass None for the installed op"
            )
        self._original = Original(
            saved_model_dir or None,
            tags=tags,
            tables=tables,
            keep=keep,
            min_table_mb=min_table_mb,
            store_as=store_as,
            op_library=op_library,
            meta=meta_graph_def,
        )
        if model_version is None and not self._original.default_version():
            model_version = "1"
        self._conversion = Conversion(
            self._original,
            redis_url=redis_url,
            redis_passwd=redis_passwd,
            time_out=redis_timeout,
            model_version=model_version,
            key_prefix=key_prefix,
            store=store,
            base_version=base_version,
            max_upload_mb_per_s=max_upload_mb_per_s,
            replica_wait_s=replica_wait_s,
            op_path=os.fspath(lookup_lib_path) if lookup_lib_path else None,
        )
        self._debug_dir = debug_dir and files.checked(debug_dir)
        self._edited = False

    def edit_graph(self) -> None:
        """Replaces the lookups. Raises GraphEditError if no table can move."""
        _ = self._conversion.rewritten
        if self._debug_dir and not self._edited:
            self._conversion.write_graph_texts(self._debug_dir)
        self._edited = True

    def upload(self) -> int:
        """Writes the rows to Redis, and returns how many."""
        self.edit_graph()
        with self._conversion.undoing_on_failure():
            return self._conversion.upload_rows()

    def save(self, output_dir: files.Path, test_data_path: Any = None) -> str:
        """Verifies the model and publishes it as `output_dir`/<version>, which it returns.

        Before `upload()` it is written unverified. If verification fails, the upload is undone.
        """
        self.edit_graph()
        conversion, options = self._conversion, SampleOptions(test_data_path)
        if test_data_path is not None and not (conversion.upload and self._original.folder):
            raise UsageError("comparing outputs needs saved_model_dir, and upload() before save()")
        output = conversion.open_output(output_dir)
        sample = conversion.sample(options) if conversion.upload else None
        with conversion.undoing_on_failure():
            report = conversion.save(output, options, sample)
        if not conversion.upload:
            conversion.notices.add(f"{output.path} is {report.verdict}")
        return output.path

    @property
    def meta_graph_def(self) -> MetaGraphDef:
        """The original until `edit_graph()`, and the edited one from then on."""
        return self._conversion.rewritten.meta if self._edited else self._original.meta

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
        return self._conversion.keys.version

    @property
    def embed_name_to_ids(self) -> dict[str, int]:
        return {table.name: table.id for table in self._original.plan.tables}

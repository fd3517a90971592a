"""Loads a model for `predict`, with what turns users' rows into its requests."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from graphedit.core.errors import GraphEditError
from graphedit.core.options import ModelOptions, PredictOptions
from graphedit.core.progress import Notices
from graphedit.data.batch import Batch
from graphedit.data.feed import Feeder, wanted_columns
from graphedit.data.read import Wanted, read_rows
from graphedit.data.sample import choose_signature
from graphedit.graph.analysis.converted import looked_up_tables
from graphedit.graph.analysis.describe import describe_signatures
from graphedit.graph.ir.model import Model
from graphedit.graph.ir.signatures import default_name
from graphedit.graph.passes.expose import expose_embeddings
from graphedit.runtime.library import load_custom_ops, load_op_library
from graphedit.runtime.scorer import Scorer
from graphedit.runtime.session import Served, output_tensors
from graphedit.savedmodel.folder import SavedModelFolder


@dataclass(frozen=True)
class LoadedModel:
    """A signature that is ready to score rows."""

    scorer: Scorer
    feeder: Feeder
    wanted: Wanted

    def scored(self, data: Any) -> Iterator[tuple[Batch, dict[str, pa.Array]]]:
        """Each batch of the rows, with a column for each result."""
        for batch in read_rows(data, self.wanted):
            yield (
                batch,
                self.scorer.score(self.feeder.requests(batch, lambda: self.scorer.sizer.size)),
            )


def load_for_scoring(path: str, model: ModelOptions, options: PredictOptions) -> LoadedModel:
    load_custom_ops(model.op_library)
    load_op_library()
    folder, notify = SavedModelFolder(path, model.tags), Notices().add
    name = options.signature or default_name(folder.meta) or "serving_default"
    spec = choose_signature(describe_signatures(Model(folder.meta)), name)
    wanted, feeder = (
        wanted_columns([spec], options.input_map),
        Feeder(spec, options.input_map, notify),
    )
    meta, tensors = None, output_tensors(folder.meta.signature_def[name].outputs)
    if options.embed_only:
        if not looked_up_tables(folder.meta):
            raise GraphEditError(
                f"--embed_only needs a converted model, and {path} is not one. Convert it first"
            )
        meta, tensors = expose_embeddings(folder.meta, name)
    served = Served(folder.path, model.tags, folder.path, meta)
    return LoadedModel(Scorer(served, tensors, options, feeder.fixed_size, notify), feeder, wanted)

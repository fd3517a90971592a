"""Makes up rows from a signature, for a first trial. They show little about real traffic."""

from typing import Any

import numpy as np

from graphedit.core.inputs import SignatureSpec
from graphedit.data.batch import Batch

_UNKNOWN_LENGTH = 3
_LARGEST_FLOAT = 4  # Large inputs saturate a model, which would hide differences.


def synthetic_rows(spec: SignatureSpec, count: int, id_limit: int, seed: int) -> Batch:
    """Every number is below `id_limit`, since any of them may be used as an id."""
    generator = np.random.default_rng(seed)

    def column(dtype: str, shape: list[int]) -> list[Any]:
        if "float" in dtype:
            return list(
                generator.uniform(0, min(id_limit, _LARGEST_FLOAT) - 0.01, (count, *shape)).tolist()
            )
        limit = (
            2
            if dtype == "bool"
            else min(id_limit, 128)
            if dtype.endswith(("8", "16"))
            else id_limit
        )
        return list(generator.integers(0, limit, (count, *shape)).tolist())

    if spec.features:
        columns = {f.name: column(f.dtype, [f.size or 1]) for f in spec.features}
    else:
        shapes = (
            [size or _UNKNOWN_LENGTH for size in (given.shape or ())[1:]] for given in spec.inputs
        )
        columns = {
            given.name: column(given.dtype, shape)
            for given, shape in zip(spec.inputs, shapes, strict=True)
        }
    return Batch(columns, [f"synthetic row {number + 1}" for number in range(count)])

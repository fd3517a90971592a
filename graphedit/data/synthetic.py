"""Makes up rows from a signature, for a first trial. They show little about real traffic."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphedit.core.inputs import SignatureSpec
from graphedit.data.batch import Batch

_UNKNOWN_LENGTH = 3
_KNOWN_SHARE = 0.75
_LARGEST_FLOAT = 4  # Large inputs saturate a model, which would hide differences.


class IdSupply(NamedTuple):
    """What the model can look up."""

    limit: int  # Every made-up number is below it, since any of them may be used as an id.
    known_keys: Mapping[str, Sequence[Any]]  # By input or feature, from its vocabularies.


def synthetic_rows(spec: SignatureSpec, count: int, ids: IdSupply, seed: int) -> Batch:
    generator = np.random.default_rng(seed)

    def column(name: str, dtype: str, shape: list[int]) -> list[Any]:
        size = count, *shape
        if "float" in dtype:
            return list(generator.uniform(0, min(ids.limit, _LARGEST_FLOAT) - 0.01, size).tolist())
        narrow = 128 if dtype.endswith(("8", "16")) else ids.limit
        values = generator.integers(0, 2 if dtype == "bool" else min(ids.limit, narrow), size)
        if known := [key for key in ids.known_keys.get(name, ()) if _fits(key, dtype)]:
            drawn = generator.choice(np.array(known, object), size)
            values = np.where(generator.random(size) < _KNOWN_SHARE, drawn, values.astype(object))
        return list(values.tolist())

    if spec.features:
        columns = {f.name: column(f.name, f.dtype, [f.size or 1]) for f in spec.features}
    else:
        columns = {
            i.name: column(i.name, i.dtype, [n or _UNKNOWN_LENGTH for n in (i.shape or ())[1:]])
            for i in spec.inputs
        }
    return Batch(columns, [f"synthetic row {number + 1}" for number in range(count)])


def _fits(key: bytes | int, dtype: str) -> bool:
    """A model may print a number to look it up, or parse a string."""
    if dtype == "string" or "int" not in dtype:
        return dtype == "string"
    is_number = isinstance(key, int) or key.isdigit()
    return is_number and np.iinfo(dtype).min <= int(key) <= np.iinfo(dtype).max

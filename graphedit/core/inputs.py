"""The plain data that describes a signature's inputs, and one call of it."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
DENSE, SPARSE, RAGGED = "dense", "sparse", "ragged"


@dataclass(frozen=True)
class InputSpec:
    """One of a signature's inputs."""

    name: str
    dtype: str  # numpy's name, "string", or "composite" for a kind that rows cannot feed.
    shape: tuple[int | None, ...] | None
    kind: str = DENSE
    # The tensors that stand for a sparse one (indices, values, shape) or for a ragged one (values,
    # then each level's row splits).
    parts: tuple[str, ...] = ()
    splits_dtype: str = "int64"


@dataclass(frozen=True)
class FeatureSpec:
    """One feature that the graph parses out of a tf.Example."""

    name: str
    dtype: str
    size: int | None  # None if it may have any number of values.
    required: bool


@dataclass(frozen=True)
class SignatureSpec:
    """What a signature takes."""

    name: str
    inputs: tuple[InputSpec, ...]
    features: tuple[FeatureSpec, ...] = ()
    parses_records: bool = True  # False if nothing in the model could read a tf.Example.

    @property
    def single_string(self) -> InputSpec | None:
        """The one input that takes the rows, beside any scalar settings."""
        main = [given for given in self.inputs if given.shape != () or given.dtype == "string"]
        only = main[0] if len(main) == 1 else None
        return only if only and (only.dtype, only.kind) == ("string", DENSE) else None


@dataclass(frozen=True)
class Request:
    """One call of a signature."""

    signature: str
    feeds: Arrays
    places: list[str]  # Where each row came from. A fixed batch size may add padding after them.
    batch: int | None  # The rows fed, padding included; None if the inputs have no batch dimension.
    group: str = ""
    labels: list[Any] | None = None  # For each row: 0 or 1, or a list of them.


@dataclass
class Sample:
    """What verification runs."""

    source: str
    requests: list[Request]
    rows: int
    skipped_signatures: dict[str, str]
    groups: dict[str, int]  # Rows in each.

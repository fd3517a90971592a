"""The plain data that describes a signature's inputs, and one call of it."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class InputSpec:
    """One of a signature's inputs."""

    name: str
    dtype: str  # numpy's name, "string", or "composite" for a sparse or ragged tensor.
    shape: tuple[int | None, ...] | None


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
        only = self.inputs[0] if len(self.inputs) == 1 else None
        return only if only and only.dtype == "string" else None


@dataclass(frozen=True)
class Request:
    """One call of a signature."""

    signature: str
    feeds: Arrays
    places: list[str]  # Where each row came from. A fixed batch size may add padding after them.
    batch: int | None  # The rows fed, padding included; None if the inputs have no batch dimension.
    group: str = ""


@dataclass
class Sample:
    """What verification runs."""

    source: str
    requests: list[Request]
    rows: int
    skipped_signatures: dict[str, str]
    groups: dict[str, int]  # Rows in each.

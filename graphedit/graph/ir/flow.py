"""What tracing finds: stored tensors, the edges that carry them, and the nodes that use them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from graphedit.core.tables import Shape
from graphedit.graph.ir.calls import Slot
from graphedit.graph.ir.index import Body, Node, Ref


class Restored(NamedTuple):
    """A tensor fresh from the checkpoint. `spec` is RestoreV2's shape and slice, or empty."""

    key: str
    spec: str


@dataclass(eq=False)
class Source:
    """A variable, a large constant or a hash table: anything that might be a table."""

    kind: str  # "variable", "constant" or "hash".
    name: str
    dtype: tf.DType
    shape: Shape | None  # Planning completes it from the checkpoint.
    body: Body
    node: Node
    restored: Restored | None = None
    restored_keys: Restored | None = None  # Of a hash table.
    uses: list[Use] = field(default_factory=list, repr=False)


class Carrier(NamedTuple):
    """An edge that holds a whole source: its handle, or its value after some casts."""

    source: Source
    handle: bool
    casts: tuple[tuple[tf.DType, bool], ...] = ()  # Each one's DstT and Truncate.

    @property
    def dtype(self) -> tf.DType:
        return self.casts[-1][0] if self.casts else self.source.dtype


Value = Carrier | Restored
Binding = tuple[tuple[int, Value], ...]  # What some of a function's arguments hold.


class Kind(enum.Enum):
    """What a node does with a source."""

    ROWS = enum.auto()
    SHAPE = enum.auto()
    HARMLESS = enum.auto()  # Neither reads nor changes the values.
    ASSIGN = enum.auto()  # Replaces all the values.
    SAVE = enum.auto()
    OTHER = enum.auto()


@dataclass(eq=False)
class Frame:
    """A body as one caller sees it. A shared function has a frame for each binding."""

    body: Body
    binding: Binding
    values: dict[Ref, Value] = field(default_factory=dict)
    calls: list[tuple[Node, Slot, Frame]] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    results: list[Value | None] = field(default_factory=list)
    # The nodes that run for a signature or initialiser, and those that run to save or restore.
    serving: set[str] = field(default_factory=set)
    saving: set[str] = field(default_factory=set)
    callable: bool = False  # From Python, after tf.saved_model.load.

    def carrier(self, ref: Ref) -> Carrier | None:
        value = self.values.get(ref)
        return value if isinstance(value, Carrier) else None

    def shape_of(self, ref: Ref) -> Shape | None:
        carrier = self.carrier(ref)
        return carrier.source.shape if carrier else None


@dataclass(eq=False)
class Use:
    """One node that takes a source, as one frame sees it."""

    frame: Frame
    node: Node
    carrier: Carrier
    kind: Kind
    why: str = ""  # Why it keeps a table in the model, worded to follow the node's name.
    gathers: bool = False  # It picks from the source by index, by row or otherwise.

    @property
    def serving(self) -> bool:
        return self.node.name in self.frame.serving

    @property
    def saving(self) -> bool:
        return self.node.name in self.frame.saving

    def reason(self) -> str:
        return f"{self.frame.body.describe(self.node)} {self.why}"

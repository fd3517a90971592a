"""What TensorFlow's registry, and a model's own functions, say about ops."""

from collections.abc import Iterator

from tensorflow.core.framework.function_pb2 import FunctionDefLibrary
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python.framework import op_def_registry

LOOKUP_OP = "KvLookup"
CHECK_OP = "KvCheck"
HASH_OP = "KvHash"

# Enough of our own ops to edit a graph without loading the op library.
_OURS = [
    OpDef(
        name=LOOKUP_OP,
        output_arg=[OpDef.ArgDef(name="rows", type_list_attr="Trows")],
        is_stateful=True,
    ),
    OpDef(name=CHECK_OP, is_stateful=True),
    OpDef(name=HASH_OP, output_arg=[OpDef.ArgDef(name="low"), OpDef.ArgDef(name="high")]),
]


class OpDefs:
    """The definitions of TensorFlow's ops, of ours, and of a model's functions."""

    def __init__(self, library: FunctionDefLibrary) -> None:
        signatures = [function.signature for function in library.function]
        self._known: dict[str, OpDef | None] = {op.name: op for op in (*_OURS, *signatures)}

    def add(self, signature: OpDef) -> None:
        self._known[signature.name] = signature

    def get(self, op: str) -> OpDef | None:
        if op not in self._known:
            self._known[op] = op_def_registry.get(op)
        return self._known[op]

    def is_stateful(self, op: str) -> bool:
        definition = self.get(op)
        return definition is not None and definition.is_stateful

    def first_output(self, node: NodeDef, argument: str) -> int:
        """Functions name a tensor "node:argument:index". This is the argument's first output."""
        return next(start for name, start, _ in self._outputs(node) if name == argument)

    def output_name(self, node: NodeDef, output: int) -> str:
        name, start, _ = next(entry for entry in self._outputs(node) if output < entry[2])
        return f"{name}:{output - start}"

    def output_type(self, node: NodeDef, output: int) -> int:
        name, start, _ = next(entry for entry in self._outputs(node) if output < entry[2])
        definition = self.get(node.op)
        assert definition is not None
        arg = next(arg for arg in definition.output_arg if arg.name == name)
        if not (key := arg.type_attr or arg.type_list_attr):
            return int(arg.type)
        defaults = (attr.default_value for attr in definition.attr if attr.name == key)
        value = node.attr[key] if key in node.attr else next(defaults)
        return int(value.type or value.list.type[output - start])

    def _outputs(self, node: NodeDef) -> Iterator[tuple[str, int, int]]:
        definition = self.get(node.op)
        assert definition is not None, "unknown ops are refused before any graph is indexed"
        start = 0
        for arg in definition.output_arg:
            count = 1
            if name := arg.number_attr or arg.type_list_attr:
                defaults = (a.default_value for a in definition.attr if a.name == name)
                value = node.attr[name] if name in node.attr else next(defaults)
                count = value.i if arg.number_attr else len(value.list.type)
            yield arg.name, start, start + count
            start += count

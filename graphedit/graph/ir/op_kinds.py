"""TensorFlow's ops, grouped by what they mean for a table."""

SWITCHES = frozenset({"Switch", "RefSwitch"})
ENTERS = frozenset({"Enter", "RefEnter"})
_HINTS = ("StopGradient", "PreventGradient", "EnsureShape", "GuaranteeConst")
# Their first input's tensor is also their output's.
PASSING = frozenset({"Identity", "RefIdentity", "Snapshot", *_HINTS, *ENTERS, *SWITCHES})
ALIASES = PASSING | {"ReadVariableOp", "Cast"}
SEGMENT_OPS = {
    "SparseSegmentSum": "sum",
    "SparseSegmentMean": "mean",
    "SparseSegmentSqrtN": "sqrtn",
}
SEGMENT_READS = frozenset({*SEGMENT_OPS, *(f"{op}WithNumSegments" for op in SEGMENT_OPS)})
ND_GATHERS = frozenset({"GatherNd", "ResourceGatherNd"})
GATHERS = frozenset({"Gather", "GatherV2", "ResourceGather", *ND_GATHERS, *SEGMENT_READS})
FIND = "LookupTableFindV2"
SLICE = "StridedSlice"
HASH_TABLE_OPS = ("MutableHashTableV2", "MutableHashTableOfTensorsV2", "MutableDenseHashTableV2")
VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")
VOCABULARY_OP = "HashTableV2"
FROM_TEXT_FILE = "InitializeTableFromTextFileV2"
XLA_MODULE = "XlaCallModule"
ANONYMOUS_TABLE_OPS = (
    "AnonymousHashTable",
    "AnonymousMutableHashTable",
    "AnonymousMutableHashTableOfTensors",
    "AnonymousMutableDenseHashTable",
)

"""How many operands and results each operator has. Lowerings rely on it."""

import math

from twinfer.graph.ops.base import require
from twinfer.importers.from_tflite.node import TfliteNode

_KINDS: dict[tuple[int, float], str] = {
    (0, 0): "CALL_ONCE VAR_HANDLE",
    (1, 2): "RESHAPE",
    (1, math.inf): "ADD_N CONCATENATION IF PACK WHILE",
    (2, 2): """
        ADD ARG_MAX ARG_MIN BATCH_MATMUL BROADCAST_TO DIV EXPAND_DIMS FILL GATHER GATHER_ND MAXIMUM
        MEAN MINIMUM MIRROR_PAD MUL POW PRELU REDUCE_MAX REDUCE_MIN REDUCE_PROD RESIZE_BILINEAR
        RESIZE_NEAREST_NEIGHBOR SPLIT SQUARED_DIFFERENCE SUB SUM TILE TRANSPOSE
        CUMSUM EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND
        LOGICAL_OR NOT_EQUAL REDUCE_ALL REDUCE_ANY REVERSE_V2 TOPK_V2 EMBEDDING_LOOKUP
        ASSIGN_VARIABLE
    """,
    (2, 3): "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED PAD PADV2",
    (3, 3): """
        BATCH_TO_SPACE_ND Convolution2DTransposeBias SELECT SELECT_V2 SLICE SPACE_TO_BATCH_ND
        SPLIT_V DYNAMIC_UPDATE_SLICE RANGE TFLite_Detection_PostProcess
    """,
    (3, 4): "TRANSPOSE_CONV",
    (4, 4): "ONE_HOT STRIDED_SLICE",
    (20, 24): "UNIDIRECTIONAL_SEQUENCE_LSTM",
}
"""By the fewest and the most operands. The others take one."""
_OPERANDS = {kind: counts for counts, kinds in _KINDS.items() for kind in kinds.split()}
_SPLITTING = ("IF", "SPLIT", "SPLIT_V", "UNPACK", "WHILE")
"""These have any number of results."""
_RESULTS = {"ASSIGN_VARIABLE": 0, "CALL_ONCE": 0, "TOPK_V2": 2, "TFLite_Detection_PostProcess": 4}


def require_operands(node: TfliteNode) -> None:
    kind = node.kind.removeprefix("custom operator ")
    fewest, most = _OPERANDS.get(kind, (1, 1))
    needed = node.inputs if most == math.inf else node.inputs[: 1 if "LSTM" in kind else fewest]
    require(fewest <= len(node.inputs) <= most, f"it cannot take {len(node.inputs)} operands")
    require("" not in needed, "an operand is left out")
    results = len(node.result_types)
    fits = results == _RESULTS.get(kind, 1) or (results and kind in _SPLITTING)
    require(fits, f"it cannot have {results} results")

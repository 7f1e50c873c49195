"""Chains patterns into the model that a seed stands for."""

import math
from contextlib import suppress

import numpy as np
from onnx import TensorProto
from onnx.shape_inference import InferenceError

from twinfer.errors import TwinferError
from twinfer_harness.runtimes.case import Case
from twinfer_harness.runtimes.files.onnx_file import OnnxModel
from twinfer_harness.search.runtimes.fuzz import linear, movement, pointwise, quantized
from twinfer_harness.search.runtimes.fuzz.graph import Graph

PATTERNS = (*pointwise.PATTERNS, *linear.PATTERNS, *movement.PATTERNS, *quantized.PATTERNS)
_OPSETS = (17, 18, 21)
_EXTENTS = (1, 2, 3, 4, 4, 5, 8, 8, 9, 16, 17)
_MOST_ELEMENTS = 2**15
_LARGEST_VALUE = 1e12
"""Nearer to overflow, a legal reordering could change whether a result is finite."""


def onnx_case(seed: int) -> Case:
    """Draws until it has a valid model whose values are all finite."""
    rng = np.random.default_rng(seed)
    pattern = seed % len(PATTERNS)
    while True:
        with suppress(InferenceError, TwinferError), np.errstate(all="ignore"):
            case = _drawn(Graph(rng, _OPSETS[rng.integers(len(_OPSETS))]), pattern)
            sizes = [tensor.size for tensor in case.types.values()]
            if case.steps and 0 < max(sizes, default=0) <= _MOST_ELEMENTS and _is_tame(case):
                return case


def _is_tame(case: Case) -> bool:
    floats = (x for x in case.values.values() if x.dtype.kind == "f")
    return all((np.abs(x) < _LARGEST_VALUE).all() for x in floats)


def _drawn(g: Graph, pattern: int) -> Case:
    x = g.input(_shape(g))
    chain = [PATTERNS[pattern], *(g.pick(*PATTERNS) for _ in range(g.pick(0, 0, 1, 2)))]
    for at in g.rng.permutation(len(chain)):
        x = chain[at](g, g.with_rank(x, min(max(x.rank, 2), 4)))
    outputs = [x]
    if g.maybe(0.3):  # A fusion must keep an inner tensor that something else reads.
        inner = g.pick(*(each for each in g.results if each.kind == TensorProto.FLOAT))
        outputs.append(g("Neg", inner) if g.maybe(0.7) else inner)
    inputs = {tensor.name: array for tensor, array in g.inputs.items()}
    whole = Case(OnnxModel(g.model(outputs)), inputs)
    if any(x.name in whole.types and whole.types[x.name].shape != x.shape for x in g.results):
        raise InferenceError("the standard's text and its shape inference differ")
    return whole.piece(whole.steps)


def _shape(g: Graph) -> list[int]:
    """Equal extents let a wrong axis broadcast, and so pass for the right one."""
    while True:
        common = g.pick(*_EXTENTS[1:])
        shape = [common if g.maybe(0.6) else g.pick(*_EXTENTS) for _ in range(g.pick(2, 3, 4))]
        if len(shape) > 2 and g.maybe():
            shape[0] = 1
        if math.prod(shape) <= _MOST_ELEMENTS // 8:
            return shape

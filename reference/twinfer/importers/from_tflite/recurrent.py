"""The LSTM over a sequence, as a loop. Its weights are floats, or int8 beside float activations."""

from collections.abc import Callable, Sequence

import numpy as np
import tflite

from twinfer.errors import UnsupportedError
from twinfer.graph.ops import Function
from twinfer.graph.ops.base import require
from twinfer.importers.from_tflite import hybrid
from twinfer.importers.from_tflite.node import TfliteNode, activated
from twinfer.importers.recipes.linear import matmul
from twinfer.importers.recipes.loops import recur
from twinfer.importers.recipes.movement import concat, part_of, split_evenly
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
STATES = (18, 19)
"""The operands that are variables. At first they hold zeros."""

_Bring = Callable[[Value], Value]


def lstm(node: TfliteNode, x: Value, *operands: Value | None) -> list[Value]:
    """The outputs, and the last value of each state.

    Operands come by gate: to admit, which is optional, to keep, to propose and to emit.
    """
    options = node.options(tflite.UnidirectionalSequenceLSTMOptions)
    forward, backward, biases = (_given(operands[at : at + 4]) for at in (0, 4, 11))
    peepholes = [each and _real(each) for each in operands[8:11]]
    projection, projection_bias, h, c, *norms = operands[15:]
    if x.dtype != np.float32:
        raise UnsupportedError(f"on {x.dtype} tensors")
    if any(norms) or options.DiagonalRecurrentTensors():
        raise UnsupportedError("with layer norms or diagonal weights")
    require(len(forward) == len(backward) == len(biases), "the gates lack some weights")
    x.require_rank(3, 3)
    time = 0 if options.TimeMajor() else 1
    steps, batch = x.shape[time], x.shape[1 - time]
    require(steps > 0, "the sequence is empty")
    is_asymmetric = options.AsymmetricQuantizeInputs()
    shares = _dense(forward, is_asymmetric)(x, lambda weights: weights) + concat(biases, 0)
    fed_back = _dense(backward, is_asymmetric)
    projected = projection and _dense([projection], is_asymmetric)
    h = h or x.constant(0).broadcast((batch, backward[0].shape[1]))
    c = c or x.constant(0).broadcast((batch, backward[0].shape[0]))

    def squashed(y: Value) -> Value:
        is_tanh = options.FusedActivationFunction() == tflite.ActivationFunctionType.TANH
        return y.map(Function.TANH) if is_tanh else activated(y, options)

    def trip(present: list[Value], states: list[Value], bring: _Bring) -> list[Value]:
        def gate(sums: Value, peephole: Value | None, cell: Value) -> Value:
            return (sums + bring(peephole) * cell if peephole else sums).map(Function.SIGMOID)

        h, c = states
        sums = present[0] + fed_back(h, bring)
        *admitting, keeping, proposal, emitting = split_evenly(sums, 1, len(biases))
        keep = gate(keeping, peepholes[1], c)
        admit = gate(admitting[0], peepholes[0], c) if admitting else c.constant(1) - keep
        c = _clipped(keep * c + admit * squashed(proposal), options.CellClip())
        h = gate(emitting, peepholes[2], c) * squashed(c)
        if projected:
            h = projected(h, bring) + (bring(projection_bias) if projection_bias else 0)
            h = _clipped(h, options.ProjClip())
        return [h, c]

    traces = recur(trip, [shares.swap_axes(0, time)], [h, c])
    return [traces[0].swap_axes(0, time), *(part_of(trace, steps - 1) for trace in traces)]


def _given(gates: Sequence[Value | None]) -> list[Value]:
    require(all(gates[1:]), "an operand is left out")
    return list(filter(None, gates))


def _dense(matrices: Sequence[Value], is_asymmetric: bool) -> Callable[[Value, _Bring], Value]:
    """The product with all of these [outputs, inputs] matrices, side by side."""
    for matrix in matrices:
        matrix.require_rank(2, 2)
    columns = concat(matrices, 0).transpose((1, 0))
    if columns.dtype.kind == "f":
        return lambda x, bring: matmul(x, bring(columns))
    scales = concat(
        [hybrid.scales_of(each, None).broadcast(each.shape[:1]) for each in matrices], 0
    )
    return lambda x, bring: hybrid.product(x, bring(columns), bring(scales), is_asymmetric)


def _real(weights: Value) -> Value:
    if weights.dtype.kind == "f":
        return weights
    return weights.cast(np.float32) * hybrid.scales_of(weights, None)


def _clipped(x: Value, limit: float) -> Value:
    return x.clamp(-limit, limit) if limit > 0 else x


LOWERINGS: dict[str, Lowering] = {LSTM: lstm}

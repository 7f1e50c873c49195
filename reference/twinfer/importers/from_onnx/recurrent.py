"""Recurrent layers, each direction as a loop. The inputs of all steps share one product."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias, cast

import onnx

from twinfer.errors import UnsupportedError
from twinfer.graph.ops import Function
from twinfer.graph.ops.base import require
from twinfer.graph.types import Shape
from twinfer.importers.from_onnx import elementwise
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes.indexing import counting
from twinfer.importers.recipes.linear import matmul
from twinfer.importers.recipes.loops import recur
from twinfer.importers.recipes.movement import flip, part_of, split, split_evenly, stack, unsqueeze
from twinfer.importers.translation import Lowering, with_omitted
from twinfer.importers.value import Value

Activation: TypeAlias = Callable[[Value], Value]

_OPERATOR_ACTIVATIONS = {
    "elu": ("Elu", ["alpha"]),
    "hardsigmoid": ("HardSigmoid", ["alpha", "beta"]),
    "leakyrelu": ("LeakyRelu", ["alpha"]),
    **{kind.lower(): (kind, []) for kind in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
}
"""The operator behind a name, and the parameters that it takes from the layer's lists."""


@dataclass(frozen=True)
class _Direction:
    node: OnnxNode
    weights: Value
    """[hidden, gates × hidden], for the product with the last state."""
    bias: Value | None
    """That of the product with the last state, unless the input's share already holds it."""
    peepholes: Value | None
    activations: Sequence[Activation]

    def within(self, bring: Callable[[Value], Value]) -> "_Direction":
        bias, peepholes = (x and bring(x) for x in (self.bias, self.peepholes))
        return replace(self, weights=bring(self.weights), bias=bias, peepholes=peepholes)

    def activate(self, which: int, x: Value) -> Value:
        limit = self.node.get("clip", math.inf)
        return self.activations[which](x.clamp(-limit, limit))


def _rnn_step(layer: _Direction, x: Value, h: Value) -> list[Value]:
    return [layer.activate(0, matmul(h, layer.weights) + x)]


def _gru_step(layer: _Direction, x: Value, h: Value) -> list[Value]:
    widths = [2 * h.shape[1], h.shape[1]]
    for_gates, for_candidate = split(x, 1, widths)
    if layer.node.get("linear_before_reset"):
        sums, fed_back = split(matmul(h, layer.weights) + (layer.bias or 0), 1, widths)
        update, reset = split_evenly(layer.activate(0, sums + for_gates), 1, 2)
        recalled = reset * fed_back
    else:
        of_gates, of_candidate = split(layer.weights, 1, widths)
        update, reset = split_evenly(layer.activate(0, matmul(h, of_gates) + for_gates), 1, 2)
        recalled = matmul(reset * h, of_candidate)
    return [(h.constant(1) - update) * layer.activate(1, recalled + for_candidate) + update * h]


def _lstm_step(layer: _Direction, x: Value, h: Value, c: Value) -> list[Value]:
    sums = split_evenly(matmul(h, layer.weights) + x, 1, 4)
    peepholes = layer.peepholes and split_evenly(layer.peepholes, 0, 3)

    def gate(which: int, cell: Value) -> Value:
        return layer.activate(0, sums[which] + (peepholes[which] * cell if peepholes else 0))

    admit = gate(0, c)
    keep = c.constant(1) - admit if layer.node.get("input_forget") else gate(2, c)
    c = keep * c + admit * layer.activate(1, sums[3])
    return [gate(1, c) * layer.activations[2](c), c]


@dataclass(frozen=True)
class _Cell:
    step: Callable[..., list[Value]]
    """From the input's share of the sums and the states to the next states, the output first."""
    gates: int
    states: int
    activations: tuple[str, ...]

    def lower(
        self, node: OnnxNode, x: Value, w: Value, r: Value, *others: Value | None
    ) -> list[Value]:
        """The outputs and the last states. Half precision is computed as float32 throughout."""
        optional = (y and y.widened() for y in others)
        results = self._layer(node, x.widened(), w.widened(), r.widened(), *optional)
        return [y.cast(x.dtype) for y in results]

    def _layer(
        self, node: OnnxNode, x: Value, w: Value, r: Value, *optional: Value | None
    ) -> list[Value]:
        bias, lengths, *given_states, peepholes = with_omitted(optional, 5)
        x.require_rank(3, 3)
        r.require_rank(3, 3)
        direction = node.choice("direction", "forward", "reverse", "bidirectional")
        backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
        batch_first = bool(node.get("layout"))
        x = x.swap_axes(0, 1) if batch_first else x
        steps, batch, depth = x.shape
        count, hidden = len(backwards), node.get("hidden_size", r.shape[2])
        require(steps > 0, "the sequence is empty")
        require(node.get("clip", 1) > 0, "clip must be positive")
        _require_shape("W", w, (count, self.gates * hidden, depth))
        _require_shape("R", r, (count, self.gates * hidden, hidden))
        _require_shape("B", bias, (count, 2 * self.gates * hidden))
        _require_shape("P", peepholes, (count, 3 * hidden))
        _require_shape("sequence_lens", lengths, (batch,))
        shape, initial = (count, batch, hidden), []
        for given in given_states[: self.states]:
            _require_shape("a state", given, (batch, count, hidden) if batch_first else shape)
            state = given.swap_axes(0, 1) if given and batch_first else given
            initial.append(state or x.constant(0).broadcast(shape))
        if lengths and lengths.is_constant and min(lengths.integers("lengths"), default=0) >= steps:
            lengths = None

        activations, results = self._activations(node, count), []
        for at, is_backward in enumerate(backwards):
            shares = matmul(x, part_of(w, at).swap_axes(0, 1))
            own_bias = None
            if bias:
                first, second = split_evenly(part_of(bias, at), 0, 2)
                own_bias = second if node.get("linear_before_reset") else None
                shares = shares + first if own_bias else shares + first + second
            weights = part_of(r, at).swap_axes(0, 1)
            own_peepholes = peepholes and part_of(peepholes, at)
            functions = [next(activations) for _ in self.activations]
            layer = _Direction(node, weights, own_bias, own_peepholes, functions)
            states = [part_of(state, at) for state in initial]
            results.append(self._loop(layer, shares, states, lengths, is_backward))
        y, *finals = (stack(each) for each in zip(*results))
        if batch_first:
            return [y.transpose((2, 1, 0, 3)), *(state.swap_axes(0, 1) for state in finals)]
        return [y.swap_axes(0, 1), *finals]

    def _loop(
        self,
        layer: _Direction,
        shares: Value,
        states: list[Value],
        lengths: Value | None,
        is_backward: bool,
    ) -> list[Value]:
        """All outputs, and the last states. Past its length, a row gives 0 and keeps its state."""

        def in_order(x: Value) -> Value:
            return flip(x, 0) if is_backward else x

        def trip(
            present: list[Value], before: list[Value], bring: Callable[[Value], Value]
        ) -> list[Value]:
            fresh = self.step(layer.within(bring), present[0], *before)
            return [present[1].where(*pair) for pair in zip(fresh, before)] if lengths else fresh

        sequences = [shares]
        if lengths:
            times = counting(lengths, shares.shape, 0).reshape((shares.shape[0], 1, 1))
            sequences.append(times < unsqueeze(lengths.cast(times.dtype), [1]))
        traces = recur(trip, list(map(in_order, sequences)), states)
        outputs = sequences[1].where(in_order(traces[0]), 0) if lengths else in_order(traces[0])
        return [outputs, *(part_of(trace, trace.shape[0] - 1) for trace in traces)]

    def _activations(self, node: OnnxNode, directions: int) -> Iterator[Activation]:
        given = node.get("activations", ())
        names = [name.decode(errors="replace") for name in given] or self.activations * directions
        wanted = len(self.activations) * directions
        require(len(names) >= wanted, f"it needs {wanted} activations")
        lists = {key: iter(node.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
        for name in names:
            yield _activation(name, lists, node.opset)


def _activation(name: str, lists: Mapping[str, Iterator[float]], opset: int) -> Activation:
    """The function called `name`, which takes the parameters that it needs from `lists`."""
    match name.lower():
        case "affine":
            slope, offset = next(lists["alpha"], 1.0), next(lists["beta"], 0.0)
            return lambda x: x * slope + offset
        case "scaledtanh":
            gain, slope = next(lists["alpha"], math.nan), next(lists["beta"], math.nan)
            require(not math.isnan(gain + slope), "ScaledTanh needs an alpha and a beta")
            return lambda x: (x * slope).map(Function.TANH) * gain
        case "thresholdedrelu":
            threshold = next(lists["alpha"], 1.0)
            return lambda x: (x.constant(threshold) < x).where(x, 0)
        case known if known in _OPERATOR_ACTIVATIONS:
            kind, keys = _OPERATOR_ACTIVATIONS[known]
            parameters: dict[str, Any] = {key: next(lists[key], None) for key in keys}
            node = OnnxNode.of(onnx.helper.make_node(kind, [], [], **parameters), opset)
            return cast(Activation, partial(elementwise.LOWERINGS[kind], node))
    raise UnsupportedError(f"with the activation {name!r}")


def _require_shape(role: str, x: Value | None, shape: Shape) -> None:
    if x:
        require(x.shape == shape, f"{role} must be {list(shape)}, not {list(x.shape)}")


LOWERINGS: dict[str, Lowering] = {
    "GRU": _Cell(_gru_step, gates=3, states=1, activations=("Sigmoid", "Tanh")).lower,
    "LSTM": _Cell(_lstm_step, gates=4, states=2, activations=("Sigmoid", "Tanh", "Tanh")).lower,
    "RNN": _Cell(_rnn_step, gates=1, states=1, activations=("Tanh",)).lower,
}

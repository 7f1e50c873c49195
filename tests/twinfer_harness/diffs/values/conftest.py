"""A device simulated in NumPy float32, and the means to judge it."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest

from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.network import Derivation
from twinfer.graph.ops import Function, Reduction
from twinfer.numpy_backend.operators import evaluate
from twinfer_harness.diffs.values import ValueJudge

F32 = np.float32


def sequential(terms):
    return np.cumsum(terms, axis=-1, dtype=F32)[..., -1]


def pairwise(terms):
    while terms.shape[-1] > 1:
        terms = in_lanes(terms, 2)
        terms = terms[..., 0] + terms[..., 1]
    return terms[..., 0]


def blocked(terms):
    return sequential(sequential(in_lanes(terms, 16).swapaxes(-1, -2)))


def in_lanes(terms, lanes):
    padded = np.pad(terms, [(0, 0)] * (terms.ndim - 1) + [(0, -terms.shape[-1] % lanes)])
    return padded.reshape(*terms.shape[:-1], -1, lanes)


@dataclass(frozen=True)
class Device:
    """Rounds after every operation, and shares no arithmetic with the reference."""

    order: object = sequential
    folds: bool = False
    """Fold batch norm, start sums from the bias, and use reciprocals and lerps."""
    flushes: bool = False
    drop: object = None
    """A fault: the terms that every sum leaves out."""

    def dropping(self, terms):
        return replace(self, drop=terms)

    def run(self, network, inputs):
        values = {**network.constants, **inputs}
        with np.errstate(all="ignore"):
            for node in network.nodes:
                op, operands = node.op, [values[name] for name in node.inputs]
                if self.folds and is_foldable(network, node):
                    before = network.producers[node.inputs[0]]
                    del values[before.output]
                    x, weights, *bias = (values[name] for name in before.inputs)
                    gamma, beta, mean, variance = operands[1:]
                    scale = gamma / np.sqrt(variance + F32(op.epsilon))
                    bias = (sum(bias) - mean) * scale + beta
                    op, operands = before.op, [x, (weights.T * scale).T, bias]
                values.update(zip(node.outputs, self.compute(op, operands)))
        return values

    def compute(self, op, operands):
        method = getattr(self, type(op).__name__.lower(), None)
        if operands[0].dtype == np.float16 and not isinstance(op, ops.Cast):
            wide = [x.astype(F32) if x.dtype == np.float16 else x for x in operands]
            return [y.astype(np.float16) if y.dtype == F32 else y for y in self.compute(op, wide)]
        if operands[0].dtype != F32:
            return evaluate(op, operands)
        result = method and method(op, *map(self.flushed, operands))
        if result is None or result.dtype == bool:
            return evaluate(op, operands)
        assert result.dtype == F32
        return [self.flushed(np.asarray(result))]

    def flushed(self, x):
        return np.where(np.abs(x) < 2.0**-126, x * 0, x) if self.flushes else x

    def total(self, terms, bias=None):
        if self.drop is not None:
            terms = terms.copy()
            terms[..., self.drop] = 0
        if bias is not None:
            bias = np.broadcast_to(bias[:, None], (*terms.shape[:-1], 1))
            terms = np.concatenate([bias, terms] if self.folds else [terms, bias], axis=-1)
        return self.order(self.flushed(terms))

    def divide(self, a, b):
        return a * (F32(1) / b) if self.folds else a / b

    def conv(self, op, x, weights, bias=None):
        read = windows(x, op.window, op.layout)
        read = read.reshape(*read.shape[:-2], op.groups, 1, -1)
        terms = read * weights.reshape(op.groups, len(weights) // op.groups, -1)
        y = self.total(terms.reshape(*terms.shape[:-3], len(weights), -1), bias)
        return np.moveaxis(y, -1, op.layout.channel_axis(y.ndim))

    def convtranspose(self, op, x, weights, bias=None):
        window = op.window
        batch, channels, extents = op.layout.unpack(x.shape)
        spread = tuple((n - 1) * stride + 1 for n, stride in zip(extents, window.strides))
        stuffed = np.zeros(op.layout.pack(batch, channels, spread), F32)
        steps = tuple(slice(None, None, stride) for stride in window.strides)
        stuffed[op.layout.pack(slice(None), slice(None), steps)] = x
        pads = tuple((s - 1 - a, s - 1 - b) for s, (a, b) in zip(window.spans, window.pads))
        plain = ops.Conv(replace(window, strides=(), pads=pads), op.groups, op.layout)
        return self.conv(plain, stuffed, np.flip(weights, range(2, x.ndim)), bias)

    def matmul(self, op, a, b):
        return self.total(a[..., :, None, :] * b.swapaxes(-1, -2)[..., None, :, :])

    def averagepool(self, op, x):
        inside = windows(np.ones_like(x), op.window, op.layout).sum(-1)
        count = F32(math.prod(op.window.kernel)) if op.counted == op.window.pads else inside
        y = self.divide(self.total(windows(x, op.window, op.layout)), np.maximum(count, 1))
        return np.moveaxis(y, -1, op.layout.channel_axis(y.ndim))

    def reduce(self, op, x):
        if op.reduction in (Reduction.MAX, Reduction.MIN):
            return None
        if op.reduction is Reduction.PRODUCT:
            return x.prod(op.axes, keepdims=True)
        terms = np.moveaxis(x, op.axes, range(-len(op.axes), 0))
        terms = terms.reshape(*terms.shape[: x.ndim - len(op.axes)], -1)
        y = np.expand_dims(self.total(terms), op.axes)
        return self.divide(y, F32(terms.shape[-1])) if op.reduction is Reduction.MEAN else y

    def cumsum(self, op, x):
        if self.order is sequential:
            return np.cumsum(x, op.axis, F32)
        x, step = np.moveaxis(x, op.axis, 0), 1
        while step < len(x):
            x, step = np.concatenate([x[:step], x[step:] + x[:-step]]), 2 * step
        return np.moveaxis(x, 0, op.axis)

    def normalize(self, op, x):
        mean = ops.Reduce(Reduction.MEAN, op.axes)
        centred = x - self.reduce(mean, x)
        return self.divide(centred, np.sqrt(self.reduce(mean, centred**2) + F32(op.epsilon)))

    def softmax(self, op, x):
        powers = np.exp(x - x.max(op.axis, keepdims=True))
        total = self.total(np.moveaxis(powers, op.axis, -1))
        return self.divide(powers, np.expand_dims(total, op.axis))

    def batchnorm(self, op, x, *statistics):
        shape = (-1,) + (1,) * (x.ndim - op.axis - 1)
        gamma, beta, mean, variance = (vector.reshape(shape) for vector in statistics)
        scale = gamma / np.sqrt(variance + F32(op.epsilon))
        return x * scale + (beta - mean * scale) if self.folds else (x - mean) * scale + beta

    def elementwise(self, op, x, *others):
        if op.function is Function.COPY:
            return None
        match op.function:
            case Function.SIGMOID if self.folds:
                return 1 / (1 + np.exp(-x))
            case Function.SIGMOID:
                return np.where(x < 0, np.exp(x), 1) / (1 + np.exp(-np.abs(x)))
            case Function.EXP | Function.TANH | Function.SIN | Function.COS:
                return getattr(np, op.function.label)(x)
            case Function.DIV:
                return self.divide(x, *others)
            case Function.FAKE_QUANTIZE:
                scale, low, high = map(F32, op.parameters)
                return scale * np.clip(np.rint(self.divide(x, scale)), low, high)
        return evaluate(op, [x, *others])[0]

    def resize(self, op, x):
        if op.interpolation is ops.Interpolation.NEAREST or op.extrapolation is not None:
            return None
        if not np.isfinite(x).all():
            # The forms below read taps of weight 0.
            return None
        axes = [(axis, sampling) for axis, sampling in enumerate(op.axes) if sampling]
        for axis, sampling in reversed(axes) if self.folds else axes:
            at = F32(sampling.start) + np.arange(sampling.size, dtype=F32) * F32(sampling.step)
            t = (at - np.floor(at)).reshape(-1, *(1,) * (x.ndim - axis - 1))
            near = [x.take(np.floor(at).astype(int) + i, axis, mode="clip") for i in range(-1, 3)]
            if op.interpolation is ops.Interpolation.CUBIC:
                x = sum(v * cubic(abs(t - i), op.cubic_coefficient) for i, v in enumerate(near, -1))
            elif self.folds:
                x = near[1] + (near[2] - near[1]) * t
            else:
                x = near[1] * (1 - t) + near[2] * t
        return x


def cubic(d, a):
    return np.where(
        d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    )


def is_foldable(network, node):
    name = node.inputs[0]
    before = network.producers.get(name)
    return (
        isinstance(node.op, ops.BatchNorm)
        and before is not None
        and isinstance(before.op, ops.Filter)
        and node.op.axis == before.op.layout.channel_axis(network.types[name].rank)
        and len(network.readers[name]) == 1
        and name not in network.outputs.values()
    )


def windows(x, window, layout):
    """[batch, *positions, channels, taps]"""
    x = np.moveaxis(x, layout.channel_axis(x.ndim), -1)
    padded = np.pad(x, ((0, 0), *window.pads, (0, 0)))
    view = np.lib.stride_tricks.sliding_window_view(padded, window.spans, range(1, x.ndim - 1))
    steps = (1, *window.strides, 1, *window.dilations)
    view = view[tuple(slice(None, None, step) for step in steps)]
    return view.reshape(*view.shape[: x.ndim], -1)


DEVICES = {
    "sequential": Device(),
    "pairwise": Device(pairwise),
    "blocked": Device(blocked, folds=True),
    "folded": Device(folds=True, flushes=True),
}


class Chain:
    """A network of one input, `x`, that grows at its end and is judged as one piece."""

    def __init__(self, x, dtype=F32):
        self.x = np.asarray(x, dtype)
        self.builder = NetworkBuilder()
        self.inputs = {}
        self.last = self.input(self.x, "x")

    def input(self, array, name=None):
        name = name or self.builder.fresh_name("input")
        self.inputs[name] = np.asarray(array, self.x.dtype)
        return self.builder.input(name, self.inputs[name].shape, self.x.dtype)

    def then(self, op, *operands, swap=False):
        """Operands are names or constants. A `Function` of one operand takes its parameters."""
        if isinstance(op, Function):
            split = op.operands - 1
            op, operands = ops.Elementwise(op, operands[split:]), operands[:split]
        dtype = self.builder.types[self.last].dtype
        names = [
            x if isinstance(x, str) else self.builder.constant(np.asarray(x, dtype))
            for x in operands
        ]
        self.last = self.builder.add(op, *([*names, self.last] if swap else [self.last, *names]))
        return self

    def cast(self, dtype):
        return self.then(ops.Cast(np.dtype(dtype)))

    def at(self, name):
        """Go on from another tensor."""
        self.last = name
        return self

    def where(self, a, b):
        """`a` where the last tensor holds, else `b`. Both are names."""
        return self.then(ops.Elementwise(Function.WHERE), a, b)

    @property
    def network(self):
        self.builder.output(self.last, self.builder.fresh_name(f"y{len(self.builder.types)}"))
        return self.builder.build()

    def result(self, device=DEVICES["sequential"], x=None):
        inputs = self.inputs if x is None else {**self.inputs, "x": np.asarray(x, self.x.dtype)}
        return np.array(device.run(self.network, inputs)[self.last])

    def judge(self, got):
        got = np.asarray(got, self.builder.types[self.last].dtype)
        (judgement,) = ValueJudge(self.network, self.inputs).step([(Derivation(self.last), got)])
        return judgement

    def judge_half(self, got, half_weights=()):
        """Judge `got` as a half store."""
        with np.errstate(over="ignore"):
            stored = [(Derivation(self.last), np.asarray(got).astype(np.float16))]
        return ValueJudge(self.network, self.inputs).step(stored, half_weights)[0]

    def verdict(self, got):
        return self.judge(got).verdict.value


@pytest.fixture
def chain():
    return Chain


@pytest.fixture(params=DEVICES)
def device(request):
    """Each honest device in turn."""
    return DEVICES[request.param]


@pytest.fixture
def plain_device():
    return DEVICES["sequential"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def judge_steps():
    """Judge the tensors `stored`, and the outputs, one to a step."""

    def run(network, inputs, values, stored):
        judge = ValueJudge(network, inputs)
        names = [name for name in network.producers if name in stored and name in values]
        found = [judge.step([(Derivation(name), values[name])])[0] for name in names]
        return found + [judge.returned(y, values[name]) for y, name in network.outputs.items()]

    return run

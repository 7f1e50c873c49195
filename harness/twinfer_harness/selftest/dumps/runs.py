"""Honest and faulty runs of the small networks, each judged from its final output."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import evaluate, exact
from twinfer_harness.compare import compare
from twinfer_harness.diffs.values.diagnosis.axes import axes_of
from twinfer_harness.inputs.noise import noise
from twinfer_harness.results.arithmetic import ARITHMETICS
from twinfer_harness.selftest.dumps.imitation import Tampering, imitate
from twinfer_harness.selftest.networks import DEEP_NETWORKS, NETWORKS
from twinfer_harness.verdict import Verdict

PLACES = 3
"""How often each kind of fault is planted in each network, for each arithmetic."""

_SUBJECTS = {name: NETWORKS[name] for name in ("branches", "mobile", "attention", "decoder")}
_SUBJECTS |= DEEP_NETWORKS
_FEWEST_IN_A_CHANNEL = 16
"""The honest error of fewer elements could be near zero by chance."""


def _lost_term(node: Node, operands: Sequence[Array], y: Array) -> Array:
    weights = operands[1].copy()
    if isinstance(node.op, ops.MatMul):
        weights[..., -1, :] = 0
    else:
        weights.reshape(len(weights), -1)[:, -1] = 0
    return evaluate(node.op, [operands[0], weights, *operands[2:]])[0]


def _lost_slice(node: Node, operands: Sequence[Array], y: Array) -> Array:
    return np.where(np.arange(y.shape[-1]) == y.shape[-1] - 1, 0, y)


def _lost_element(node: Node, operands: Sequence[Array], y: Array) -> Array:
    return np.where(np.arange(y.size).reshape(y.shape) == y.argmax(), 0, y)


_FAULTS: dict[str, Tampering] = {
    "a lost term": _lost_term,
    "a lost slice": _lost_slice,
    "a lost element": _lost_element,
    "a shift": lambda node, operands, y: np.roll(y, 1),
    "a wrong scale": lambda node, operands, y: 2 * y,
    "an offset": lambda node, operands, y: y + y.std(),
}


@dataclass(frozen=True)
class Run:
    arithmetic: str
    what: str
    verdict: Verdict
    fits: str | None
    """For an honest run, when its arithmetic is not declared."""
    tolerance: float
    """The smallest with which `allclose` passes it."""
    size: float | None = None
    """How far its fault moved the output or a channel, in honest errors. None if it is honest."""


def judged_runs(seed: int, places: int, progress: Callable[[int, int], None]) -> Iterator[Run]:
    pairs = list(itertools.product(_SUBJECTS, ARITHMETICS))
    for done, (name, arithmetic) in enumerate(pairs):
        random = np.random.default_rng([seed, done])
        yield from _runs(name, _SUBJECTS[name](seed), arithmetic, places, random)
        progress(done + 1, len(pairs))


def _runs(
    name: str, network: Network, arithmetic: str, places: int, random: np.random.Generator
) -> Iterator[Run]:
    """For each place, new inputs, an honest run, and a run with each kind of fault."""
    (output,), record = network.outputs, ARITHMETICS[arithmetic]
    for _ in range(places):
        inputs = noise(network, int(random.integers(2**31)))
        truth, honest = _exact(network, inputs)[output], imitate(network, inputs, record)[output]
        dump = inputs | {output: honest}
        verdict, fits = (
            compare(network, dump, arithmetic=arithmetic).verdict,
            compare(network, dump).fits,
        )
        yield Run(arithmetic, name, verdict, fits, _tolerance(honest, truth))
        for kind, fault in _FAULTS.items():
            node = _site(network, fault, random)
            # From the fault in full down to a trace of it that rounding hides.
            strength = (4 * record.factors.unit) ** random.random()
            got = imitate(network, inputs, record, _planted(fault, node, strength))[output]
            result = compare(network, inputs | {output: got}, arithmetic=arithmetic)
            what = f"{strength:.2g} of {kind} at {node} of {name}"
            size = _size(network, output, got - honest, honest - truth)
            yield Run(arithmetic, what, result.verdict, result.fits, _tolerance(got, truth), size)


def _site(network: Network, fault: Tampering, random: np.random.Generator) -> Node:
    kinds = (ops.Filter, ops.MatMul) if fault is _lost_term else ops.Op
    nodes = [node for node in network.nodes if isinstance(node.op, kinds)]
    return nodes[random.integers(len(nodes))]


def _planted(fault: Tampering, site: Node, strength: float) -> Tampering:
    def tamper(node: Node, operands: Sequence[Array], y: Array) -> Array:
        if node is not site:
            return y
        return np.asarray(y + strength * (fault(node, operands, y) - y), y.dtype)

    return tamper


def _exact(network: Network, inputs: Mapping[str, Array]) -> dict[str, Array]:
    values = {**network.constants, **inputs}
    for node in network.nodes:
        values.update(zip(node.outputs, exact(node.op, [values[name] for name in node.inputs])))
    return values


def _tolerance(got: Array, truth: Array) -> float:
    return float(np.max(np.abs(got - truth) / (1 + np.abs(truth))))


def _size(network: Network, output: str, moved: Array, honest: Array) -> float:
    named = (axis.position for axis in axes_of(network, output) if axis.unit == "channel")
    channel = next(named, moved.ndim - 1)
    rest = tuple(axis for axis in range(moved.ndim) if axis != channel)
    by_fault, by_rounding = (np.mean(np.square(x, dtype=float), rest) for x in (moved, honest))
    if moved.size < _FEWEST_IN_A_CHANNEL * moved.shape[channel]:
        by_rounding = by_rounding.mean()
    return float(np.sqrt(np.max(by_fault / by_rounding)))

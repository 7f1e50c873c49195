"""Follows a device or a dump through one run, judging each tensor that it holds."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, combinations, islice, product

import numpy as np

from twinfer.errors import GraphError, OperandError
from twinfer.graph.network import Derivation, Network
from twinfer.graph.types import Array, TensorType
from twinfer.numpy_backend.operators import evaluate
from twinfer_harness.diffs.values.attempt import attempt
from twinfer_harness.diffs.values.bounds.movement import Rearrangement, undone
from twinfer_harness.diffs.values.diagnosis import diagnosed
from twinfer_harness.diffs.values.dumps.fusions import if_fused
from twinfer_harness.diffs.values.estimate import Estimate, NoBoundError
from twinfer_harness.diffs.values.float32 import peak
from twinfer_harness.diffs.values.half_weights import folded_gain, rounded_weights
from twinfer_harness.diffs.values.naming.fits import Fit, fitting
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.rule import unjudged
from twinfer_harness.diffs.values.sampling.ensemble import Sampler
from twinfer_harness.diffs.values.sampling.replicas import half_overflow
from twinfer_harness.diffs.values.sampling.verdict import Trial, can_sample, sample
from twinfer_harness.diffs.values.trips import trip_by_trip
from twinfer_harness.results.arithmetic import FORMATS, NATIVE, SINGLE, Arithmetic
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.verdict import Verdict

_MOST_READINGS = 32


class ValueJudge:
    """Judges one run of `network`, the model as imported, on the caller's `inputs`.

    It keeps its own copy of every array, so the caller may reuse the memory. Tensors that are
    `dumped` will come one to a step, in a topological order, and share their runs of samples.
    """

    def __init__(
        self,
        network: Network,
        inputs: Mapping[str, Array],
        arithmetic: Arithmetic = NATIVE,
        dumped: Mapping[str, Array] | None = None,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self._network, self._arithmetic, self._progress = network, arithmetic, progress
        self._known = {**network.constants, **{name: np.array(x) for name, x in inputs.items()}}
        self._bad_copies: dict[str, Array] = {}
        self._declared_copies: dict[str, Array] = {}
        """What steps with declared arithmetic stored, under each tensor that it rearranges."""
        self._halves: dict[str, Array] = {}
        """The same for half storage alone, even where it is the only copy."""
        self._returned: dict[str, Array] = {}
        self._sound: dict[str, Piece] = {}
        self._failed: dict[str, tuple[Piece, Mapping[str, Array], Array]] = {}
        """For each computed tensor that disagrees, what it was judged from, and the tensor."""
        self._dumped, self._samplers = dict(dumped or {}), dict[Arithmetic, Sampler]()
        self.pieces: dict[str, Piece] = {}
        """Those of the dumped tensors that the model computes."""
        earlier = set(self._known)
        for name in sorted(self._dumped.keys() - earlier, key=network.positions.__getitem__):
            self.pieces[name] = Piece.cut(network, name, earlier, arithmetic)
            earlier.add(name)

    def step(
        self,
        stored: Sequence[tuple[Derivation, Array]],
        half_weights: Collection[str] = (),
        winograd: Mapping[str, int] | None = None,
    ) -> list[Judgement]:
        """Judge one step's outputs from earlier steps, then adopt them as the basis for later.

        A 16-bit array for a float32 tensor declares half storage. Each of `half_weights` is the
        result of a sum of products and the affine nodes folded into it, and declares that the
        folded weights were rounded to half. `winograd` names convolutions in the same way, each
        with the m of its F(m×m, 3×3).
        """
        weights, sizes, complaint = self._declared(half_weights, winograd or {})
        fresh: dict[str, Array] = {}
        declared_copies: dict[str, Array] = {}
        judgements: dict[int, Judgement] = {}
        for position in _widest_first(stored):
            derivation, array = stored[position]
            name, declared = derivation.source, self._network.types.get(derivation.source)
            halved = bool(declared and declared.dtype == np.float32 and _is_narrow(array))
            stored_as = array.dtype if halved else None
            array = np.array(array, np.float32 if halved else None)
            if refusal := self._refusal(derivation, array):
                judgements[position] = refusal
                continue
            got = _in_model_layout(array, derivation, self._network.types[name])
            known = {name: fresh[name]} if name in fresh else self._known
            piece = Piece.cut(self._network, name, known, self._arithmetic)
            piece = replace(piece, stored_as=stored_as, half_weights=weights, winograd=sizes)
            judgements[position] = (
                unjudged(piece, complaint, got.size)
                if complaint
                else self._judge(piece, known, got)
            )
            if name not in known:
                fresh[name] = got
            elif judgements[position].verdict is Verdict.DISAGREE:
                self._bad_copies[name] = got
                continue
            if halved or weights or sizes:
                declared_copies.update(self._rearranged_from(name, got))
            if halved:
                self._halves.update(self._rearranged_from(name, got))
        self._known.update(fresh)
        for name, copy in declared_copies.items():
            if name not in self._known or not np.array_equal(
                copy, self._known[name], equal_nan=True
            ):
                self._declared_copies[name] = copy
        return [replace(judgements[i], peak=peak(array)) for i, (_, array) in enumerate(stored)]

    def returned(self, output_name: str, array: Array) -> Judgement:
        """Judge an array that the caller received. The judgement bears the output's name."""
        name = self._network.outputs[output_name]
        judgement = self._refusal(Derivation(name), array)
        if judgement is None:
            got = np.array(array)
            known = {name: self._returned[name]} if name in self._returned else self._known
            piece = Piece.cut(self._network, name, known, self._arithmetic)
            judgement = self._judge(piece, known, got)
            if name not in self._known and judgement.verdict is Verdict.AGREE:
                self._returned.setdefault(name, got)
        return replace(judgement, tensor=output_name, peak=peak(array))

    @np.errstate(all="ignore")
    def fit(self, tensor: str, established: Collection[Arithmetic] = ()) -> Fit | None:
        """The undeclared arithmetic that explains a tensor which disagrees."""
        if tensor not in self._failed:
            return None
        piece, known, got = self._failed[tensor]
        has_floats = any(piece.network.types[x.output].dtype in FORMATS for x in piece.nodes)
        if not (has_floats and can_sample(piece)):
            return None

        def trial_under(arithmetic: Arithmetic) -> Trial:
            return sample(self._sampler(piece, known, arithmetic), piece, got)

        fit = fitting(piece, known, got, piece.coarsest, established, trial_under)
        if fit and piece.winograd:  # The step has declared that itself.
            return Fit(replace(fit.arithmetic, winograd=self._arithmetic.winograd), fit.has_marks)
        return fit

    def _sampler(self, piece: Piece, known: Mapping[str, Array], arithmetic: Arithmetic) -> Sampler:
        if not (piece.nodes and piece.target in self.pieces):
            return Sampler(known, arithmetic)
        if arithmetic not in self._samplers:
            every, pieces = ChainMap(self._known, self._dumped), self.pieces.values()
            self._samplers[arithmetic] = Sampler(
                every, arithmetic, filter(can_sample, pieces), progress=self._progress
            )
        return self._samplers[arithmetic]

    def _rearranged_from(self, name: str, array: Array) -> Iterator[tuple[str, Array]]:
        """The tensor, and each one that it merely rearranges: a copy of it holds them all."""
        yield name, array
        while (node := self._network.producers.get(name)) and isinstance(node.op, Rearrangement):
            name = node.inputs[0]
            array = undone(node.op, array, self._network.types[name])
            yield name, array

    def _declared(
        self, halved: Collection[str], winograd: Mapping[str, int]
    ) -> tuple[dict[str, Estimate], dict[str, int], str]:
        """Half weights and Winograd sizes, by the sum that has them, or why there can be none."""
        try:
            found = [rounded_weights(self._network, name) for name in halved]
            sizes = {
                folded_gain(self._network, name, "as Winograd's")[0].output: size
                for name, size in winograd.items()
            }
        except NoBoundError as error:
            return {}, {}, str(error)
        return {node.output: weights for node, weights in found}, sizes, ""

    @np.errstate(all="ignore")
    def _judge(self, piece: Piece, known: Mapping[str, Array], got: Array) -> Judgement:
        try:
            judgement = self._best(piece, known, got)
        except OperandError as error:
            if not self._failed:
                raise
            return unjudged(piece, str(error), got.size)
        if piece.nodes and judgement.verdict is not Verdict.DISAGREE and self._arithmetic.fuses:
            self._sound[piece.target] = piece
        return judgement

    def _best(self, piece: Piece, known: Mapping[str, Array], got: Array) -> Judgement:
        """The best judgement over the copies that the step may have read."""
        found = []
        piece, known = trip_by_trip(piece, known, got)
        ways = list(filter(None, [piece, piece.with_byte_factors()]))
        for way, copies in product(ways, self._readings(piece)):
            reading = (way.shortened(copies), {**known, **copies}) if copies else (way, known)
            judgement, sampled = attempt(reading[0], self._sampler(*reading, way.coarsest), got)
            if judgement.verdict is Verdict.AGREE:
                return judgement
            found.append((judgement, reading, sampled))
        best, reading, sampled = min(
            found, key=lambda f: (f[0].verdict is Verdict.DISAGREE, f[0].failures)
        )
        for way in ways:
            if best.verdict is Verdict.DISAGREE and self._arithmetic.fuses:
                best = if_fused(way, known, got, best, self._sound)
        if best.verdict is not Verdict.DISAGREE:
            return best
        if not piece.sources.isdisjoint(self._bad_copies):
            # The step may have read a bad copy, which has had its finding.
            with_bad_copies = {**known, **self._declared_copies, **self._bad_copies}
            second, _ = attempt(piece, Sampler(with_bad_copies, piece.coarsest), got)
            if second.verdict is not Verdict.DISAGREE:
                return second
        if piece.nodes:
            self._failed[piece.target] = *reading, got
        best = diagnosed(best, *reading, got, sampled)
        overflow = half_overflow(*reading, got) if self._arithmetic.fuses else ""
        return replace(best, pattern="; ".join(filter(None, [best.pattern, overflow])))

    def _readings(self, piece: Piece) -> Iterator[dict[str, Array]]:
        """The sets of copies that the piece may have read: all, none, then the mixtures."""
        read = {name for node in piece.nodes for name in node.inputs}
        copies = {name: self._declared_copies[name] for name in read & self._declared_copies.keys()}
        for name in read & piece.sources - copies.keys() - self._halves.keys():
            if (copy := self._moved_half(name)) is not None:
                copies[name] = copy
        names = sorted(copies)
        sizes = dict.fromkeys([len(names), *range(len(names))])
        subsets = chain.from_iterable(combinations(names, size) for size in sizes)
        for subset in islice(subsets, _MOST_READINGS):
            yield {name: copies[name] for name in subset}

    def _moved_half(self, name: str) -> Array | None:
        """The tensor as a step gets it that rearranges a half copy itself, if there is one."""
        if name in self._halves:
            return self._halves[name]
        node = self._network.producers.get(name)
        if not (node and isinstance(node.op, Rearrangement)):
            return None
        source = self._moved_half(node.inputs[0])
        return None if source is None else evaluate(node.op, [source])[0]

    def _refusal(self, derivation: Derivation, array: Array) -> Judgement | None:
        """The judgement on an array that cannot be read as the tensor it claims to be."""
        name, verdict = derivation.source, Verdict.INCONCLUSIVE
        if name not in self._network.types:
            return Judgement(name, (), verdict, "the model has no such tensor", array.size)
        try:
            complaint = _misfit(array, _stages(derivation, self._network.types[name])[-1])
        except GraphError as error:
            complaint = f"has a derivation that does not fit: {error}"
        if not complaint:
            return None
        origins = Piece.cut(self._network, name, self._known).origins
        if derivation.moves:
            return Judgement(name, origins, verdict, f"its rearranged copy {complaint}", array.size)
        return Judgement(name, origins, Verdict.DISAGREE, f"it {complaint}", array.size, array.size)


def _widest_first(stored: Sequence[tuple[Derivation, Array]]) -> list[int]:
    """An order in which each copy follows the one that it could have been made from."""
    halved = {derivation.source: array.dtype for derivation, array in stored if _is_narrow(array)}

    def rank(position: int) -> int:
        derivation, array = stored[position]
        if derivation.source not in halved or array.dtype != np.float32:
            return 1
        with np.errstate(over="ignore"):
            narrowed = array.astype(halved[derivation.source]).astype(np.float32)
        return 2 if np.array_equal(narrowed, array, equal_nan=True) else 0

    return sorted(range(len(stored)), key=rank)


def _is_narrow(array: Array) -> bool:
    return FORMATS.get(array.dtype, SINGLE) != SINGLE


def _misfit(array: Array, declared: TensorType) -> str:
    if (array.shape, array.dtype) == (declared.shape, declared.dtype):
        return ""
    return f"is {TensorType(array.shape, array.dtype)}, not {declared}"


def _stages(derivation: Derivation, source: TensorType) -> list[TensorType]:
    """The type before each move, and after the last."""
    stages = [source]
    for move in derivation.moves:
        stages += move.result_types(stages[-1:])
    return stages


def _in_model_layout(array: Array, derivation: Derivation, source: TensorType) -> Array:
    for move, before in reversed(list(zip(derivation.moves, _stages(derivation, source)))):
        array = undone(move, array, before)
    return array

"""Follows a device through one run, judging each tensor that it stores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from twinfer.errors import BindingError, GraphError
from twinfer.graph import ops
from twinfer.graph.network import Derivation, Network
from twinfer.graph.types import Array, TensorType
from twinfer_harness.values.judgement import Judgement
from twinfer_harness.values.pieces import Piece
from twinfer_harness.values.rule import judge_piece
from twinfer_harness.verdict import Verdict


class ValueJudge:
    """Judges one run of `network`, the model as imported, on the caller's `inputs`.

    It keeps its own copy of every array, so the caller may reuse the memory.
    """

    def __init__(self, network: Network, inputs: Mapping[str, Array]) -> None:
        if set(inputs) != set(network.inputs):
            raise BindingError(f"the inputs are {list(network.inputs)}, not {list(inputs)}")
        for name, array in inputs.items():
            if complaint := _misfit(array, network.types[name]):
                raise BindingError(f"input {name!r} {complaint}")
        self._network = network
        self._known = {**network.constants, **{name: np.array(x) for name, x in inputs.items()}}
        self._bad_copies: dict[str, Array] = {}
        self._returned: dict[str, Array] = {}

    def step(self, stored: Sequence[tuple[Derivation, Array]]) -> list[Judgement]:
        """Judge one step's outputs from earlier steps, then adopt them as the basis for later."""
        fresh: dict[str, Array] = {}
        judgements = []
        for derivation, array in stored:
            name = derivation.source
            if refusal := self._refusal(derivation, array):
                judgements.append(refusal)
                continue
            got = _in_model_layout(np.array(array), derivation, self._network.types[name])
            judgement = self._judge(name, got, fresh.get(name))
            judgements.append(judgement)
            if name not in self._known and name not in fresh:
                fresh[name] = got
            elif judgement.verdict is Verdict.DISAGREE:
                self._bad_copies[name] = got
        self._known.update(fresh)
        return judgements

    def returned(self, output_name: str, array: Array) -> Judgement:
        """Judge an array that the caller received. The judgement bears the output's name."""
        if output_name not in self._network.outputs:
            raise BindingError(
                f"the outputs are {list(self._network.outputs)}, not {output_name!r}"
            )
        name = self._network.outputs[output_name]
        judgement = self._refusal(Derivation(name), array)
        if judgement is None:
            got = np.array(array)
            judgement = self._judge(name, got, self._returned.get(name))
            if name not in self._known and judgement.verdict is Verdict.AGREE:
                self._returned.setdefault(name, got)
        return replace(judgement, tensor=output_name)

    def _judge(self, name: str, got: Array, first_copy: Array | None) -> Judgement:
        known = self._known if first_copy is None else {name: first_copy}
        piece = Piece.cut(self._network, name, known)
        judgement = judge_piece(piece, known, got)
        if judgement.verdict is Verdict.DISAGREE and not piece.sources.isdisjoint(self._bad_copies):
            # The step may have read a bad copy, which has had its finding.
            second = judge_piece(piece, {**known, **self._bad_copies}, got)
            if second.verdict is not Verdict.DISAGREE:
                return second
        return judgement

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
        if isinstance(move, ops.Reshape):
            array = array.reshape(before.shape)
        else:
            array = array.transpose(np.argsort(move.sources))
    return array

"""A dump beside one import of its model."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from twinfer.graph.network import Derivation, Network
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.dumps.ties import settled_ties
from twinfer_harness.diffs.values.judge import ValueJudge
from twinfer_harness.inputs.dumps import FittedDump, fit_dump
from twinfer_harness.results.arithmetic import Arithmetic
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.verdict import Verdict


@dataclass(frozen=True)
class Reading:
    network: Network
    """It has every tensor of the model as an output."""
    outputs: Collection[str]
    """The model's own."""
    dump: Mapping[str, Array]
    arithmetic: Arithmetic
    progress: Callable[[int, int], None]

    @cached_property
    def fitted(self) -> FittedDump:
        return fit_dump(self.network, self.dump)

    @cached_property
    def names(self) -> list[str]:
        """What there is to judge: each tensor under its own name, then under any alias."""
        network, held = self.network, [*self.fitted.arrays, *self.fitted.misshapen]
        tensors = network.outputs
        positions = {tensor: position for position, tensor in enumerate(network.producers)}
        return sorted(
            (name for name in held if name not in network.inputs or name in self.outputs),
            key=lambda name: (positions.get(tensors[name], -1), tensors[name] != name),
        )

    @cached_property
    def inputs(self) -> dict[str, Array]:
        return {name: self.fitted.arrays[name] for name in self.network.inputs}

    @cached_property
    def dumped(self) -> dict[str, Array]:
        """The first copy of each tensor."""
        fitting = [name for name in self.names if name in self.fitted.arrays]
        return {self.network.outputs[name]: self.fitted.arrays[name] for name in reversed(fitting)}

    @cached_property
    def judge(self) -> ValueJudge:
        known = self.inputs | settled_ties(self.network, self.inputs, self.dumped, self.arithmetic)
        return ValueJudge(self.network, known, self.arithmetic, self.dumped, self.progress)

    @cached_property
    def judgements(self) -> list[Judgement]:
        return list(self._judged())

    def origin(self, name: str) -> tuple[str, ...]:
        producer = self.network.producers.get(self.network.outputs[name])
        return producer.origin if producer else ()

    def _judged(self) -> Iterator[Judgement]:
        """A constant that is as the model has it gets no judgement, since nothing computed it."""
        network, fitted = self.network, self.fitted
        for name in self.names:
            tensor = network.outputs[name]
            if name in fitted.misshapen:
                shapes = f"{list(fitted.misshapen[name])}, not {list(network.types[tensor].shape)}"
                yield Judgement(name, self.origin(name), Verdict.DISAGREE, f"its shape is {shapes}")
                continue
            (judgement,) = self.judge.step([(Derivation(tensor), fitted.arrays[name])])
            judgement = replace(judgement, tensor=name)
            if tensor not in network.constants or name in self.outputs:
                yield judgement
            elif judgement.verdict is not Verdict.AGREE:
                count = f"{judgement.failures:,} of {judgement.elements:,}"
                yield replace(judgement, reason=f"{count} elements are not the model's constant")

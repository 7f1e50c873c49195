"""Each way in which a user can run a model, with the caller's memory under guard."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from twinfer.api.compiled import CompiledModel
from twinfer.backends.plan import Plan
from twinfer.errors import OperandError, StateError
from twinfer.graph.types import Array
from twinfer.runtime.execution import Observer
from twinfer.runtime.working_memory import WorkingMemHandle
from twinfer.tensors.storage import MemorySource
from twinfer_harness.diffs.arena_watch import ArenaWatch
from twinfer_harness.diffs.guards import Guarded, GuardedArray, GuardedHandle
from twinfer_harness.results.findings import Finding, Kind, Naming


class Path(ABC):
    """One way to run `model`, in a working memory of its own."""

    name: str
    source: MemorySource
    """What the backend must be able to import."""
    inputs: Mapping[str, Guarded]
    outputs: Mapping[str, Guarded]

    def __init__(self, model: CompiledModel, memory: WorkingMemHandle) -> None:
        self.model, self.memory = model, memory
        self.plan: Plan = model.runtime.get_plan(memory.get_network_id())
        self.naming = Naming(self.plan, model.optimized.network)
        first_output = len(self.plan.steps) - len(model.outputs)
        self.output_positions = {name: at for at, name in enumerate(model.outputs, first_output)}
        self.inputs, self.outputs = {}, {}
        self.findings: list[Finding] = []
        """What runs have done to the caller's memory."""
        self.has_replayed = False
        """Whether the latest run was a replay."""
        memory.allocate()
        self.arena = ArenaWatch(self.plan, memory)

    def run(
        self,
        inputs: Mapping[str, Array],
        observer: Observer | None = None,
        shift: int = 0,
        spacing: int = 1,
    ) -> dict[str, Array]:
        """Run once, into poisoned outputs. `shift` and `spacing` lay out the caller's arrays."""
        earlier = self.inputs, self.outputs
        self._provide(shift, spacing)
        for name, guarded in self.inputs.items():
            guarded.fill(inputs[name])
        for guarded in self.outputs.values():
            guarded.fill(None)
        recording = self.memory.recording
        try:
            self._execute(observer)
        except OperandError:
            # What this run left in its outputs must not count as the next one's damage.
            for guarded in self.outputs.values():
                guarded.collect()
            raise
        self.has_replayed = recording is not None and self.memory.recording is recording
        results = {name: guarded.collect() for name, guarded in self.outputs.items()}
        if not self.findings:
            self.findings += self._damage(self.inputs, self.outputs, "the caller's")
        if not self.findings:
            self.findings += self._damage(*earlier, "an earlier run's")
        return results

    def close(self) -> None:
        """Give up the working memory, so that the next path has room for its own."""
        self.arena.close()
        # A run that failed may have left a tensor mapped.
        with contextlib.suppress(StateError):
            self.memory.free()

    @property
    def latest_run(self) -> str:
        """What a message calls it."""
        kinds = ["replayed"] if self.has_replayed else []
        if self.source:
            kinds.append(self.name)
        return f"a {' '.join(kinds)} run" if kinds else "an untraced run"

    @abstractmethod
    def _provide(self, shift: int, spacing: int) -> None:
        """Set `inputs` and `outputs` for the next run."""

    @abstractmethod
    def _execute(self, observer: Observer | None) -> None: ...

    def _damage(
        self, inputs: Mapping[str, Guarded], outputs: Mapping[str, Guarded], whose: str
    ) -> Iterator[Finding]:
        places = [(at, name, "input", x) for at, (name, x) in enumerate(inputs.items())]
        places += [(self.output_positions[name], name, "output", x) for name, x in outputs.items()]
        for position, name, side, guarded in places:
            if damage := guarded.damage():
                run = self.latest_run if self.has_replayed or self.source else "a run"
                message = f"{run} changed {damage} {whose} {side}"
                yield Finding(Kind.VALUE, position, (), name, message)


class Copying(Path):
    """`model.run`, which may copy the caller's arrays or work in them. Each run gets new ones."""

    name = "plain"
    source = MemorySource.UNDEFINED
    inputs: Mapping[str, GuardedArray]
    outputs: Mapping[str, GuardedArray]

    def __init__(self, model: CompiledModel) -> None:
        network_id = model.loaded_for(self.source)
        super().__init__(model, model.runtime.create_working_mem_handle(network_id))

    def _provide(self, shift: int, spacing: int) -> None:
        model = self.model
        self.inputs = {name: GuardedArray(x, shift, spacing) for name, x in model.inputs.items()}
        self.outputs = {name: GuardedArray(x, shift, spacing) for name, x in model.outputs.items()}

    def _execute(self, observer: Observer | None) -> None:
        inputs = dict(enumerate(guarded.array for guarded in self.inputs.values()))
        outputs = dict(enumerate(guarded.array for guarded in self.outputs.values()))
        self.model.runtime.execute(self.memory, inputs, outputs, observer=observer)


class Importing(Copying):
    """A network loaded with `MemorySource.MALLOC`, which takes only dense arrays."""

    name = "zero-copy"
    source = MemorySource.MALLOC

    def _provide(self, shift: int, spacing: int) -> None:
        super()._provide(0, 1)


class Resident(Path):
    """`model.on_device()`, on handles that stay the same from run to run."""

    name = "resident"
    source = MemorySource.DEVICE

    def __init__(self, model: CompiledModel) -> None:
        owner, tensors = model.optimized.owner, model.optimized.network.outputs
        inputs = {name: GuardedHandle(x, owner(name)) for name, x in model.inputs.items()}
        outputs = {
            name: GuardedHandle(x, owner(tensors[name])) for name, x in model.outputs.items()
        }
        self._resident = model.on_device(
            {name: guarded.handle for name, guarded in inputs.items()},
            {name: guarded.handle for name, guarded in outputs.items()},
        )
        super().__init__(model, self._resident.memory)
        self.inputs, self.outputs = inputs, outputs

    def _provide(self, shift: int, spacing: int) -> None:
        pass

    def _execute(self, observer: Observer | None) -> None:
        self._resident.run(observer)

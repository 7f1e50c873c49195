"""Judges every way to run a compiled model: step by step, replayed, resident and zero-copy."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from twinfer.api.compiled import CompiledModel
from twinfer.errors import DeviceError, TwinferError
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer.tensors.log import Call
from twinfer_harness.diffs.paths import Copying, Importing, Resident
from twinfer_harness.diffs.plans import diff_plan
from twinfer_harness.diffs.repeats import Repeats, differing
from twinfer_harness.diffs.trace import Trace, kind_of
from twinfer_harness.results.arithmetic import Arithmetic
from twinfer_harness.results.findings import Finding, Naming
from twinfer_harness.verdict import Verdict


class Runs:
    """Runs `model`, which was compiled from `network`, in each way until one disagrees.

    The plain run is traced. Every other run passes if it gives the same bits.
    """

    def __init__(
        self,
        network: Network,
        model: CompiledModel,
        other_inputs: Mapping[str, Array],
        on_step: Callable[[int | None], None],
        arithmetic: Arithmetic,
    ) -> None:
        self._network, self._model, self._other_inputs = network, model, other_inputs
        self._on_step, self._arithmetic = on_step, arithmetic
        self.findings: list[Finding] = []
        """At the steps of the plain run's plan."""
        self.names: list[str] = []
        """The kinds of run that were judged."""

    def judge(self, inputs: Mapping[str, Array], log: list[Call]) -> Trace:
        """Returns the trace of the plain run. `log` has recorded the backends since before load."""
        path = Copying(self._model)
        trace = Trace(self._network, path, inputs, log, self._on_step, self._arithmetic)
        trace.run()
        self.names.append("stepwise")
        self.findings += trace.findings + path.findings
        if trace.is_complete:
            with self._errors_as_findings():
                self._repeat(path, trace)
        path.close()
        for kind in (Resident, Importing):
            backends = self._model.optimized.backends
            if all(kind.source & x.import_flags for x in backends) and not self._disagrees():
                with self._errors_as_findings():
                    self._judge_other_plan(kind(self._model), trace)
                self.names.append(kind.name)
        return trace

    def _judge_other_plan(self, path: Copying | Resident, trace: Trace) -> None:
        """Caller memory changes the plan, and so may change a kernel and its rounding."""
        self._add(path, diff_plan(path.naming).findings, names_the_run=True)
        if self._disagrees():
            return
        self._sign_of_life()
        path.arena.poison()
        if differing(path.run(trace.inputs), trace.outputs):
            trace = Trace(
                self._network, path, trace.inputs, None, self._sign_of_life, self._arithmetic
            )
            trace.run()
            self._add(path, trace.findings, names_the_run=True)
        self._add(path, path.findings)
        if not self._disagrees():
            self._repeat(path, trace)
        path.close()

    def _repeat(self, path: Copying | Resident, trace: Trace) -> None:
        repeats, known = Repeats(trace, self._other_inputs, self._sign_of_life), len(path.findings)
        found = repeats.findings(path, locates=not self._disagrees())
        self._add(path, path.findings[known:] + found)
        if repeats.has_replayed and "replayed" not in self.names:
            self.names.append("replayed")

    @contextmanager
    def _errors_as_findings(self) -> Iterator[None]:
        """Turn an error into a finding. An untraced run's stands at the first output."""
        try:
            yield
        except DeviceError:
            raise
        except TwinferError as error:
            model = self._model
            naming = Naming(model.plan, model.optimized.network)
            position = len(model.plan.steps) - len(model.outputs)
            message = f"in a later run: {error}"
            self.findings.append(naming.finding(kind_of(error), position, None, message))

    def _add(
        self, path: Copying | Resident, findings: list[Finding], names_the_run: bool = False
    ) -> None:
        """Both plans have the same steps, though not always in the same order."""
        positions = {step.guid: at for at, step in enumerate(self._model.plan.steps)}
        prefix = f"in a {path.name} run, " if names_the_run else ""
        for finding in findings:
            position = positions[path.plan.steps[finding.step].guid]
            self.findings.append(replace(finding, step=position, message=prefix + finding.message))

    def _disagrees(self) -> bool:
        return any(finding.verdict is Verdict.DISAGREE for finding in self.findings)

    def _sign_of_life(self, position: int | None = None) -> None:
        self._on_step(None)

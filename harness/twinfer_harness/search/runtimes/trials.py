"""One run of a runtime on one case, and the verdict on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from twinfer.errors import BindingError, UnsupportedError
from twinfer.graph.types import Array, TensorType
from twinfer_harness.compare import DumpResult, compare
from twinfer_harness.results.findings import Finding, Kind
from twinfer_harness.runtimes.base import Request, Runtime
from twinfer_harness.runtimes.case import Case
from twinfer_harness.runtimes.driver import Driver, Run
from twinfer_harness.verdict import Verdict


@dataclass(frozen=True)
class Trial:
    case: Case
    run: Run
    result: DumpResult

    @property
    def verdict(self) -> Verdict:
        return self.result.verdict

    @property
    def fault(self) -> Finding:
        return self.result.findings[0]

    def fails_like(self, other: "Trial") -> bool:
        """A wrong value is not a crash, and what an arithmetic explains is not a wrong value."""
        if self.verdict is not Verdict.DISAGREE or self.run.ending != other.run.ending:
            return False
        return not self.result.fits or bool(other.result.fits)


@dataclass(frozen=True)
class Examiner:
    """Runs cases on a runtime, and judges them in its arithmetic unless one is declared."""

    driver: Driver
    runtime: Runtime
    arithmetic: str | None = None
    any_rounding: bool | None = None

    def on(self, runtime: Runtime) -> "Examiner":
        return replace(self, runtime=runtime)

    def trial(self, case: Case, earlier: Sequence[Trial] = ()) -> Trial:
        """`earlier` trials of the same case save judging the same bits again."""
        with case.request(self.runtime) as request:
            run = self.driver.run(self.runtime, request)
            alike = (trial for trial in earlier if run.outputs and run.is_like(trial.run))
            return next(alike, None) or self._judged(case, run, request)

    def judged(self, case: Case, run: Run) -> Trial:
        with case.request(self.runtime) as request:
            return self._judged(case, run, request)

    def run(self, case: Case) -> Run:
        with case.request(self.runtime) as request:
            return self.driver.run(self.runtime, request)

    def _judged(self, case: Case, run: Run, request: Request) -> Trial:
        if run.failure:
            is_fault = not run.is_refusal or self._loads_unoptimised(request)
            verdict = Verdict.DISAGREE if is_fault else Verdict.INCONCLUSIVE
            return Trial(case, run, self._blamed(case, run, "", run.failure, verdict))
        if run.coverage.is_none:
            idle = f"ran no node on {run.device}, so nothing was tested"
            return Trial(case, run, self._blamed(case, run, "", idle, Verdict.INCONCLUSIVE))
        result = self._compared(case, run, request, run.outputs)
        if run.second_outputs and result.verdict is not Verdict.DISAGREE:
            second = self._compared(case, run, request, run.second_outputs)
            if second.verdict is Verdict.DISAGREE:
                note = "the session's first run agrees, and its second does not"
                run = replace(run, outputs=run.second_outputs)
                result = replace(second, notes=[*second.notes, note])
        return Trial(case, run, result)

    def _loads_unoptimised(self, request: Request) -> bool:
        """If so, the runtime has the operators, and a rewrite or a delegate breaks the model."""
        plain = self.runtime.unoptimised()
        if plain is None or plain == self.runtime:
            return False
        return not self.driver.run(plain, request).failure

    def _compared(
        self, case: Case, run: Run, request: Request, outputs: Mapping[str, Array]
    ) -> DumpResult:
        for name, got in outputs.items():
            if name in case.types and _is_transposed(got, case.types[name]):
                given = TensorType(got.shape, got.dtype)
                return self._blamed(case, run, name, f"gave {given}, not {case.types[name]}")
        rounding = self.runtime.any_rounding if self.any_rounding is None else self.any_rounding
        arithmetic = self.arithmetic or run.arithmetic
        dump = {**outputs, **case.inputs}
        try:
            return compare(request.path, dump, arithmetic=arithmetic, any_rounding=rounding)
        except BindingError as error:
            if not any(x in case.types and y.dtype != case.types[x].dtype for x, y in dump.items()):
                raise
            return self._blamed(case, run, "", f"gave a wrong type: {error}")
        except UnsupportedError as error:
            cause = " ".join(str(error).partition("\nto judge the rest")[0].split())
            return self._blamed(case, run, "", f"cannot be judged: {cause}", Verdict.INCONCLUSIVE)

    def _blamed(
        self, case: Case, run: Run, tensor: str, what: str, verdict: Verdict = Verdict.DISAGREE
    ) -> DumpResult:
        nodes = tuple(node.name for node in case.steps)
        message = f"{self.runtime.name} {what}"
        finding = Finding(Kind.VALUE, 0, nodes, tensor, message, verdict=verdict)
        return DumpResult([finding], [], [], self.arithmetic or run.arithmetic or "float32")


def _is_transposed(got: Array, declared: TensorType) -> bool:
    """A dump may have another layout, but a runtime's output must have the model's."""
    return got.shape != declared.shape and sorted(got.shape) == sorted(declared.shape)

"""What a check found, as plain values that can leave the process."""

from dataclasses import dataclass, field

from twinfer.backends.plan import StepKind
from twinfer.compiler.options import Options
from twinfer.compiler.precision import LARGEST_HALF
from twinfer.graph.network import Signature
from twinfer.tensors.log import Call
from twinfer_harness.results.coverage import Coverage, scope_lines
from twinfer_harness.results.findings import Finding, Kind, Naming, fitting_all
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.verdict import Verdict


@dataclass(frozen=True)
class StepRecord:
    """Nodes and tensors bear the model's names."""

    kind: StepKind
    label: str
    nodes: tuple[str, ...]
    tensors: tuple[str, ...]
    """What the step stores, or for an output what it hands over."""
    code: str
    """The kernel's source, if it was asked for."""


@dataclass(frozen=True)
class BlockRecord:
    tensors: tuple[str, ...]
    """More than one if they overwrite each other in place."""
    first: int
    last: int
    bin: int
    offset: int
    size: int


@dataclass(frozen=True)
class PlanRecord:
    steps: tuple[StepRecord, ...]
    blocks: tuple[BlockRecord, ...]
    arena_size: int
    lower_bound: int

    @classmethod
    def of(cls, naming: Naming, with_code: bool = False) -> "PlanRecord":
        plan = naming.plan
        steps = (
            StepRecord(
                step.kind,
                step.label,
                step.origin,
                tuple(map(naming.tensor, step.outputs or step.inputs)),
                step.group.context.backend.write_code(step.group)
                if with_code and step.group
                else "",
            )
            for step in plan.steps
        )
        blocks = (
            BlockRecord(
                tuple(map(naming.tensor, plan.lifetimes[block.index].roots)),
                *(block.start_of_life, block.end_of_life, index, block.offset, block.mem_size),
            )
            for index, bin_ in enumerate(plan.bins)
            for block in bin_.mem_blocks
        )
        return cls(tuple(steps), tuple(blocks), plan.arena_size, plan.lower_bound)

    @property
    def kernels(self) -> int:
        return sum(step.kind is StepKind.KERNEL for step in self.steps)


NO_PLAN = PlanRecord((), (), 0, 0)
"""That of another runtime, which shows neither its plan nor its map states."""
NOT_APPLICABLE = "not applicable"


@dataclass(frozen=True)
class Result:
    backend: str
    device: str
    device_class: str
    options: Options
    plan: PlanRecord
    reference_kernels: int
    """How many groups the reference makes of the same model."""
    float_tensors: frozenset[str]
    """The model's tensors that half precision would narrow."""
    findings: list[Finding] = field(default_factory=list)
    """Earliest first, with those that disagree before those that are inconclusive."""
    judgements: list[tuple[int, Judgement]] = field(default_factory=list)
    """Each with the position of its step, as are `calls`."""
    calls: list[tuple[int, Call]] = field(default_factory=list)
    runs: tuple[str, ...] = ()
    """The ways of running the model that were judged."""
    drift: dict[str, float] = field(default_factory=dict)
    """For each output, its largest distance from the reference's over the reference's peak."""
    blank_outputs: list[str] = field(default_factory=list)
    """The outputs without a finite value."""
    has_hung: bool = False
    incident: str = ""
    """What ended an earlier attempt at this check, through no fault of the backend."""
    cures: list[str] | None = None
    """The switches that each make a disagreement go away, if they were tried."""
    regressions: list[str] = field(default_factory=list)
    """What is worse than in a baseline."""
    other_backends: tuple[str, ...] = ()
    """Where the layers ran that `backend` refused."""
    coverage: Coverage = field(default_factory=Coverage)
    signature: Signature = field(default_factory=Signature)
    version: str = ""
    """Of another runtime."""
    arithmetic: str = "float32"
    """What the values were judged against."""
    notes: list[str] = field(default_factory=list)
    runtime_runs: int | None = None
    """How often another runtime ran, for the verdict and the place of a fault."""
    second_opinion: str | None = None
    """What the format's own runtime says of the import, if it was asked."""

    def __post_init__(self) -> None:
        kinds = list(Kind)
        self.findings.sort(
            key=lambda f: (f.verdict is not Verdict.DISAGREE, f.step, kinds.index(f.kind))
        )

    @property
    def verdict(self) -> Verdict:
        if self.findings:
            return self.findings[0].verdict
        return Verdict.AGREE if self.judgements else Verdict.INCONCLUSIVE

    @property
    def fits(self) -> str | None:
        """An undeclared arithmetic that explains every disagreement."""
        return fitting_all(self.findings)

    @property
    def overall(self) -> Verdict:
        """The verdict of the diffs, unless the run is worse than its baseline."""
        return Verdict.DISAGREE if self.regressions else self.verdict

    @property
    def headline(self) -> str:
        return self.verdict.value if self.overall is self.verdict else "regressed"

    @property
    def scope(self) -> list[str]:
        return list(scope_lines(self.signature, self.coverage, self.backend, self.other_backends))

    @property
    def has_plan(self) -> bool:
        return self.plan != NO_PLAN

    @property
    def subject(self) -> str:
        """What was checked, and where."""
        backend = f"{self.backend} {self.version}".rstrip()
        judged = "" if self.has_plan else f", judged as {self.arithmetic}"
        return f"{backend} on {self.device}{judged}"

    @property
    def unavailable(self) -> list[str]:
        """The comparisons that this device gives no means to make."""
        if any(call.driver_maps is None for _, call in self.calls):
            return ["the driver's map count"]
        return []

    @property
    def warnings(self) -> list[str]:
        """Outputs that test little, and tensors that would overflow at half precision."""
        blank = [
            f"output {x!r} is all NaN or infinite: try other inputs" for x in self.blank_outputs
        ]
        peaks = {j.tensor: j.peak for _, j in self.judgements if j.peak > LARGEST_HALF}
        overflows = [
            f"{name!r} reaches {peak:.3g}, which overflows half precision"
            for name, peak in peaks.items()
            if name in self.float_tensors
        ]
        incidents = [self.incident] if self.incident else []
        return [*incidents, *blank, *overflows]

    def status_of(self, kind: Kind) -> str:
        """A diff's verdict in words. One that does not apply never agrees."""
        is_applicable = self.has_plan or kind is Kind.VALUE
        return self.verdict_of(kind).value if is_applicable else NOT_APPLICABLE

    def verdict_of(self, kind: Kind) -> Verdict:
        found = next((f.verdict for f in self.findings if f.kind is kind), Verdict.AGREE)
        has_run = (kind is Kind.PLAN or self.judgements) and not self.coverage.is_none
        return found if has_run or found is Verdict.DISAGREE else Verdict.INCONCLUSIVE

"""What the three diffs report."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from twinfer.backends.plan import Plan
from twinfer.graph.network import Network
from twinfer_harness.results.arithmetic import arithmetic_named
from twinfer_harness.results.judgement import Element
from twinfer_harness.verdict import Verdict


class Kind(enum.Enum):
    """In the order in which one fault causes the next."""

    PLAN = "plan"
    STATE = "state"
    VALUE = "value"


@dataclass(frozen=True)
class Finding:
    kind: Kind
    step: int
    """The position in the plan."""
    nodes: tuple[str, ...]
    tensor: str
    message: str
    worst: Element | None = None
    verdict: Verdict = Verdict.DISAGREE
    pattern: str = ""
    """What the wrong elements have in common."""
    fits: str | None = None
    """The name of an undeclared arithmetic that explains the error."""

    @property
    def description(self) -> str:
        return f"{self.message}; {self.pattern}" if self.pattern else self.message


def fitting_all(findings: Iterable[Finding]) -> str | None:
    """The coarsest of the arithmetics that explain the disagreements, if each has one."""
    names = [each.fits for each in findings if each.verdict is Verdict.DISAGREE]
    if not (names and all(names)):
        return None
    found = map(arithmetic_named, filter(None, names))
    return min(found, key=lambda x: (x.factors.bits, x.stores.bits, x.sums.bits, -x.winograd)).name


@dataclass(frozen=True)
class Naming:
    """Turns a plan's positions and stored tensors into the model's names."""

    plan: Plan
    network: Network
    """The network as optimised."""

    def tensor(self, stored: str) -> str:
        return self.network.derivation(stored).source

    def finding(self, kind: Kind, position: int, stored: str | None, message: str) -> Finding:
        """A finding at a step, about `stored` or else the step's first tensor."""
        step = self.plan.steps[position]
        tensor = self.tensor((*step.outputs, *step.inputs)[0] if stored is None else stored)
        return Finding(kind, position, step.origin, tensor, message)

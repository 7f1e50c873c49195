"""What a failure looks like, apart from the names and numbers of one case."""

import re
from dataclasses import dataclass

from twinfer.errors import TwinferError
from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer_harness.results.findings import Finding, Kind
from twinfer_harness.results.result import Result
from twinfer_harness.verdict import Verdict

_PARTICULARS = re.compile(r"'[^']*'|\[[^]]*]|\b(?:nan|inf)\b|-?\d[\d.,]*(?:e[-+]?\d+)?")


@dataclass(frozen=True)
class Symptom:
    kind: str
    """That of a finding, or the class of the error that ended the check."""
    message: str
    nodes: tuple[str, ...] = ()
    operator: str = ""
    """The one that leads `nodes`: the first that is not elementwise, if there is such."""

    @classmethod
    def of_finding(cls, finding: Finding, network: Network) -> "Symptom":
        leader = min(nodes_named(network, finding.nodes), key=_is_minor, default=None)
        operator = leader.op.label if leader else ""
        return cls(finding.kind.value, finding.message, finding.nodes, operator)

    @classmethod
    def of_error(cls, error: TwinferError) -> "Symptom":
        return cls(type(error).__name__, str(error).partition("\n")[0])

    @property
    def signature(self) -> tuple[str, str, str]:
        """Equal for failures that probably have one cause."""
        # Whichever operator stores it, such a value is simply too large.
        operator = "" if self.is_overflow else self.operator
        return self.kind, operator, _PARTICULARS.sub("", self.message)

    @property
    def is_overflow(self) -> bool:
        """Whether the right value is beyond half precision, which no backend could store."""
        return "overflows half precision" in self.message

    @property
    def is_fatal(self) -> bool:
        """Whether the process that ran the check crashed or hung."""
        return bool(re.search(r" (crashed|hung): ", self.message))

    def resembles(self, other: "Symptom") -> bool:
        """Whether `other`, seen on part of the same model, is the same failure."""
        if self.kind not in (kind.value for kind in Kind):
            return self.signature == other.signature
        if self.is_overflow != other.is_overflow:
            return False
        is_near = self.operator == other.operator or not set(self.nodes).isdisjoint(other.nodes)
        return is_near and (self.kind, self.is_fatal) == (other.kind, other.is_fatal)

    def __str__(self) -> str:
        return f"{self.kind}{f' in {self.operator}' if self.operator else ''}: {self.message}"


def disagreements(result: Result, network: Network) -> list[Symptom]:
    """Earliest first, with the backend's faults before the model's overflows."""
    faults = (finding for finding in result.findings if finding.verdict is Verdict.DISAGREE)
    symptoms = (Symptom.of_finding(finding, network) for finding in faults)
    return sorted(symptoms, key=lambda symptom: symptom.is_overflow)


def nodes_named(network: Network, names: tuple[str, ...]) -> list[Node]:
    """The nodes that stand for any of the model's nodes called `names`."""
    return [node for node in network.nodes if not set(node.origin).isdisjoint(names)]


def _is_minor(node: Node) -> tuple[bool, bool]:
    """What a backend folds into a neighbour's kernel leads only if nothing else does."""
    return isinstance(node.op, ops.ELEMENTWISE), isinstance(node.op, ops.Pad | ops.Reshape)

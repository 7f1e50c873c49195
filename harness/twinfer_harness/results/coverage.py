"""How much of a plan, or of many, ran on the backend under test."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from twinfer.graph.network import Signature


class Coverage(NamedTuple):
    """Counts the steps that compute, and not the copies in, out and between backends."""

    on_backend: int = 0
    total: int = 0

    @classmethod
    def of_all(cls, parts: Iterable["Coverage"]) -> "Coverage":
        return cls(*map(sum, zip(*parts)))

    @property
    def is_none(self) -> bool:
        """Whether there are steps, and all of them ran elsewhere."""
        return self.total > 0 and self.on_backend == 0

    def describe(self, backend: str) -> str:
        return f"{self.on_backend} of {self.total} steps ran on {backend}"


def scope_lines(
    signature: Signature, coverage: Coverage, backend: str, others: Sequence[str]
) -> Iterator[str]:
    """What ran, if that is less than the whole file on one backend."""
    if signature.left_out:
        yield f"signature {signature.key!r}; left out: {', '.join(map(repr, signature.left_out))}"
    if others:
        rest = f", and the rest on {' and '.join(others)}"
        yield coverage.describe(backend) + (rest if coverage.on_backend < coverage.total else "")

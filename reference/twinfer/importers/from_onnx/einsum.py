"""Einsum, as transposes, sums and matrix products."""

import math
import re
from dataclasses import dataclass

from twinfer.graph.ops import Reduction
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes.linear import matmul, reduce
from twinfer.importers.recipes.movement import cut, squeeze
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_ELLIPSIS_LABELS = "0123456789"
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?")


@dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis."""

    value: Value
    labels: str

    def extents(self, labels: str) -> list[int]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: str) -> Value:
        return self.value.transpose(map(self.labels.index, labels))

    def diagonal(self) -> "_Term":
        """With one axis for each label."""
        repeated = next((c for c in self.labels if self.labels.count(c) > 1), None)
        if repeated is None:
            return self
        pair = [axis for axis, label in enumerate(self.labels) if label == repeated][:2]
        others = [axis for axis in range(self.value.rank) if axis not in pair]
        moved = self.value.transpose(others + pair)
        *leading, rows, columns = moved.shape
        require(rows == columns, f"the axes labelled {repeated} differ in extent")
        flat = moved.reshape((*leading, rows * columns))
        line = cut(flat, {len(leading): slice(None, None, rows + 1)})
        return _Term(line, "".join(self.labels[axis] for axis in others) + repeated).diagonal()

    def summed(self, needed: str) -> "_Term":
        """Summed over the labels that are not `needed`."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        total = squeeze(reduce(self.value, axes, Reduction.SUM), axes)
        return _Term(total, _among(self.labels, needed))


def einsum(node: OnnxNode, *operands: Value) -> Value:
    spellings, result = _parse(node.get("equation"), [x.rank for x in operands])
    dtype = operands[0].dtype
    if _rounds_twice(spellings, result):
        operands = tuple(x.widened() for x in operands)
    first, *others = (_Term(x, labels).diagonal() for x, labels in zip(operands, spellings))
    for done, second in enumerate(others, 2):
        first = _contract(first, second, result + "".join(spellings[done:]))
    return first.summed(result).ordered(result).cast(dtype)


def _rounds_twice(spellings: list[str], result: str) -> bool:
    """Whether it takes several products, or a product and a sum over one operand's own label."""
    if len(spellings) != 2:
        return len(spellings) > 2
    unshared = set(spellings[0]) ^ set(spellings[1])
    return not unshared <= set(result)


def _parse(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with digits for the axes of an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(all(_TERM.fullmatch(term) for term in (*terms, result)), f"{equation!r} is no equation")
    require(len(terms) == len(ranks), f"{equation!r} does not have {len(ranks)} operands")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    batch = _ELLIPSIS_LABELS[: max(hidden)]
    terms = [term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, hidden)]
    require(list(map(len, terms)) == ranks, f"{equation!r} does not fit ranks {ranks}")
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    result = result.replace("...", batch)
    require(
        len(set(result)) == len(result) and set(result) <= set("".join(terms)),
        f"the result of {equation!r} has a new or repeated label",
    )
    return terms, result


def _contract(a: _Term, b: _Term, needed: str) -> _Term:
    a, b = a.summed(needed + b.labels), b.summed(needed + a.labels)
    shared = _among(a.labels, b.labels)
    batch, inner = _among(shared, needed), _outside(shared, needed)
    rows, columns = _outside(a.labels, shared), _outside(b.labels, shared)
    depths = [m if n == 1 else n for m, n in zip(a.extents(inner), b.extents(inner))]

    def matrices(term: _Term, free: str) -> Value:
        leading, extents = term.extents(batch), term.extents(free)
        full = term.ordered(batch + free + inner).broadcast(leading + extents + depths)
        return full.reshape((*leading, math.prod(extents), math.prod(depths)))

    y = matmul(matrices(a, rows), matrices(b, columns).swap_axes(-1, -2)).cast(a.value.dtype)
    y = y.reshape((*y.shape[:-2], *a.extents(rows), *b.extents(columns)))
    return _Term(y, batch + rows + columns)


def _among(labels: str, others: str) -> str:
    return "".join(label for label in labels if label in others)


def _outside(labels: str, others: str) -> str:
    return "".join(label for label in labels if label not in others)


LOWERINGS: dict[str, Lowering] = {"Einsum": einsum}

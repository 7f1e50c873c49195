"""Comparisons, logic and selection by a condition."""

from collections.abc import Callable
from functools import partial

from twinfer.graph.ops import Function, Reduction
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.from_tflite.reduction import reduced
from twinfer.importers.recipes.elementwise import logical_not, plain
from twinfer.importers.recipes.movement import unsqueeze
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "EQUAL": lambda a, b: a.map(Function.EQUAL, b),
    "GREATER": lambda a, b: b < a,
    "GREATER_EQUAL": lambda a, b: b <= a,
    "LESS": lambda a, b: a < b,
    "LESS_EQUAL": lambda a, b: a <= b,
    "NOT_EQUAL": lambda a, b: logical_not(a.map(Function.EQUAL, b)),
}


def select(node: TfliteNode, condition: Value, a: Value, b: Value) -> Value:
    """`a` where `condition` holds, else `b`. A vector of conditions runs along the first axis."""
    if condition.rank == 1:
        condition = unsqueeze(condition, range(1, a.rank))
    return condition.where(a, b)


LOWERINGS: dict[str, Lowering] = {
    **{kind: plain(comparison) for kind, comparison in COMPARISONS.items()},
    "LOGICAL_AND": plain(Function.MIN),
    "LOGICAL_NOT": plain(logical_not),
    "LOGICAL_OR": plain(Function.MAX),
    "REDUCE_ALL": partial(reduced, reduction=Reduction.MIN),
    "REDUCE_ANY": partial(reduced, reduction=Reduction.MAX),
    "SELECT": select,
    "SELECT_V2": plain(Function.WHERE),
}

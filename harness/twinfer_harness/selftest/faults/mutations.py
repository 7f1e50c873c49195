"""Changes to a kernel in the making that do not depend on the text of its source."""

from collections.abc import Callable
from dataclasses import replace
from types import UnionType
from typing import Any

from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.graph import ops
from twinfer_accel.kernels.code import lanes_of
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Point
from twinfer_harness.selftest.planting import Original, Patches
from twinfer_harness.selftest.sites import is_a


def change_operators(
    patches: Patches,
    group: KernelComponentGroup,
    kind: type[ops.Op] | UnionType | ops.Function,
    change: Callable[[Any], dict[str, object]],
) -> None:
    """The generator sees each such operator with the attributes that `change` gives for it."""
    for component in group.components:
        op: Any = component.op
        if is_a(op, kind):
            patches.set(component, "op", replace(op, **change(op)))


def change_result(patches: Patches, change: Callable[[Math, str], str]) -> None:
    """The epilogue gets the expression that `change` makes of the anchor's value."""

    def finish(original: Original, kernel: Fused, point: Point, value: str) -> None:
        m = kernel.math(kernel.anchor.destinations[0], point)
        original(kernel, point, m.let(change(m, value)))

    patches.wrap(Fused, "finish", finish)


Store = Callable[[Point, str], None]


def change_stores(patches: Patches, change: Callable[[Fused, Store, Point, str], None]) -> None:
    """`change(kernel, store, point, value)` writes each single element."""

    def lanes(original: Original, kernel: Fused, tensor: int, point: Point, value: str) -> None:
        def store(at: Point, element: str) -> None:
            original(kernel, tensor, at, element)

        for lane, element in enumerate(lanes_of(value, point.width)):
            change(kernel, store, point.part(lane), element)

    patches.wrap(Fused, "store", lanes)

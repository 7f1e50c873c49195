"""Names the shape of a kernel's work, under which its measured schedule is kept."""

import math
from collections.abc import Iterable

from twinfer.graph import ops
from twinfer.graph.types import DType
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.scalars import HALF, NARROW


def result_types(kernel: Fused) -> list[DType]:
    """The types in which a kernel stores."""
    return [kernel.group.context.infos[y].data_type for y in kernel.group.outputs]


def key_of(kernel: Fused, kind: str) -> str:
    """`kind` names the family of schedules. Nothing of the model but its shapes goes in."""
    group, words = kernel.group, [kind]
    for component in group.components:
        op = component.op
        if isinstance(op, ops.Filter | ops.MatMul):
            words += [op.label, *(_spelled(kernel.shape(x)) for x in component.sources[:2])]
        if isinstance(op, ops.Filter):
            window = op.window
            pads = (pad for pair in window.pads for pad in pair)
            words += [f"s{_spelled(window.strides)}", f"d{_spelled(window.dilations)}"]
            words += [f"p{_spelled(pads)}"]
    size = math.prod(kernel.shape(kernel.anchor.destinations[0]))
    streamed = [
        group.context.infos[x].data_type
        for x in group.inputs
        if kernel.constant(x) is None
        and (x in kernel.anchor.sources or math.prod(kernel.shape(x)) >= size)
    ]
    return " ".join([*words, *map(_named, streamed), "to", *map(_named, result_types(kernel))])


def _named(dtype: DType) -> str:
    """Both 16-bit floats are fastest with the same schedule."""
    return str(HALF if dtype in NARROW else dtype)


def _spelled(numbers: Iterable[int]) -> str:
    return "x".join(map(str, numbers))

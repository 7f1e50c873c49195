"""Names the shape of a kernel's work, under which its measured schedule is kept."""

import math
from collections.abc import Iterable

from twinfer.graph import ops
from twinfer.graph.types import DType
from twinfer_accel.kernels.fused import Fused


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
    return " ".join([*words, *map(str, streamed), "to", *map(str, result_types(kernel))])


def _spelled(numbers: Iterable[int]) -> str:
    return "x".join(map(str, numbers))

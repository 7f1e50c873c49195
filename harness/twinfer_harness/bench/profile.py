"""Each kernel's time, beside the arithmetic and the bytes that its step cannot avoid."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from twinfer.api.compiled import CompiledModel
from twinfer.backends.plan import Step
from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array
from twinfer_accel.devices.device import Device
from twinfer_accel.kernels.gpu.schedule import uses_tensor_cores
from twinfer_accel.tuning.timing import step_times
from twinfer_harness.results.findings import Naming

_SECONDS = 1.0


@dataclass(frozen=True)
class Line:
    label: str
    tensor: str
    seconds: float
    operations: int
    bytes: int
    on_tensor_cores: bool


def profile(device: Device, model: CompiledModel, inputs: Mapping[str, Array]) -> list[Line]:
    network = model.optimized.network
    naming = Naming(model.plan, network)
    return [
        Line(
            label=step.label,
            tensor=naming.tensor(step.outputs[0]),
            seconds=seconds,
            operations=sum(operations(node, network) for node in step.nodes),
            bytes=_bytes(step),
            on_tensor_cores=choice is not None and uses_tensor_cores(choice),
        )
        for step, seconds, choice, _ in step_times(device, model, inputs, _SECONDS)
    ]


def operations(node: Node, network: Network) -> int:
    """Count two operations for each term of a sum of products, else one for each element."""
    op = node.op
    x, *others = (network.types[name] for name in node.inputs)
    y = network.types[node.outputs[0]]
    if isinstance(op, ops.ConvTranspose):
        return 2 * x.size * others[0].size // max(op.groups * others[0].shape[1], 1)
    if isinstance(op, ops.Conv):
        return 2 * y.size * math.prod(others[0].shape[1:])
    if isinstance(op, ops.MatMul):
        return 2 * y.size * x.shape[-1]
    if isinstance(op, ops.Recur):
        weights = sum(each.size for each in others[op.sequences :] if each.rank == 2)
        return 2 * math.prod(y.shape[:2]) * weights
    if isinstance(op, ops.Pool):
        return y.size * math.prod(op.window.kernel)
    if isinstance(op, (*ops.ELEMENTWISE, ops.Reduce, ops.Softmax, ops.Normalize, ops.Resize)):
        return max(x.size, y.size)
    return 0


def _bytes(step: Step) -> int:
    """The bytes of each operand and result, once. A gather reads no more than it gives."""
    group = step.group
    assert group is not None
    infos = group.context.infos
    sizes = {
        tensor: math.prod(infos[tensor].shape) * infos[tensor].data_type.itemsize
        for member in group.components
        for tensor in (*member.sources, *member.destinations)
    }
    for member in group.components:
        if isinstance(member.op, ops.Gather | ops.Slice):
            sizes[member.sources[0]] = min(sizes[member.sources[0]], sizes[member.destinations[0]])
    return sum(sizes[tensor] for tensor in (*group.inputs, *group.outputs))

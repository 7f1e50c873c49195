"""Seeded noise that suits the types of a network's inputs, drawn without running it."""

from collections.abc import Mapping

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array, TensorType
from twinfer.importers import ModelSource, read_model
from twinfer.importers.shapes import Shapes

_SAME_VALUES = (ops.Reshape, ops.Reorder, ops.Slice, ops.Broadcast, ops.Concat, ops.Split, ops.Cast)


def noise(network: Network, seed: int) -> dict[str, Array]:
    """Floats in [−1, 1), indices in range, pixels over their whole type, and masks of 0 and 1."""
    random = np.random.default_rng(seed)
    inputs = {}
    values: Array
    for name in network.inputs:
        shape, dtype = network.types[name].shape, network.types[name].dtype
        if dtype.kind == "f":
            values = random.uniform(-1, 1, shape)
        elif limit := _index_limit(network, name):
            values = random.integers(0, limit, shape)
        elif dtype.kind != "b" and dtype.itemsize <= 2:
            values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
        else:
            values = np.asarray(random.random(shape) < 0.75)
            # A mask that hides a whole row would leave attention undefined.
            np.atleast_1d(values)[..., :1] = True
        inputs[name] = np.asarray(values, dtype)
    return inputs


def read_on_noise(
    model: ModelSource, shapes: Shapes, signature: str | None = None, seed: int = 0
) -> tuple[Network, dict[str, Array]]:
    """The network, and the noise that it was read for if its graph depends on its inputs."""
    drawn: dict[str, Array] = {}

    def draw(types: Mapping[str, TensorType]) -> dict[str, Array]:
        drawn.update(noise(Network((), types, {}, tuple(types), {}), seed))
        return drawn

    return read_model(model, shapes, signature=signature, inputs=draw), drawn


def _index_limit(network: Network, name: str) -> int | None:
    """The shortest axis that the values of `name` index, if they index any."""
    if network.types[name].quantization or network.types[name].dtype.itemsize == 1:
        return None
    extents, waiting, seen = [], [name], {name}
    while waiting:
        tensor = waiting.pop()
        for node in network.readers[tensor]:
            if isinstance(node.op, ops.Gather | ops.GatherElements) and node.inputs[1] == tensor:
                extents.append(network.types[node.inputs[0]].shape[node.op.axis])
            elif isinstance(node.op, _SAME_VALUES) or _selects(node, tensor):
                waiting += set(node.outputs) - seen
                seen.update(node.outputs)
    return min(extents, default=None)


def _selects(node: Node, tensor: str) -> bool:
    """Converters wrap negative indices with a selection, which lets the others through."""
    return node.op == ops.Elementwise(ops.Function.WHERE) and tensor in node.inputs[1:]

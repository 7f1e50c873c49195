"""One token of a decoder shaped like Llama 3.2 1B, as PyTorch exports it and as it runs it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper

from twinfer_harness.inputs.language import decoders

NAME, HELD = "llama_1b", 128
SIZES = decoders.Sizes(
    vocabulary=128256, layers=16, heads=32, groups=8, channels=64, hidden=8192, positions=2048
)
ONE_LAYER = replace(SIZES, vocabulary=8192, layers=1)
_INLINE_BYTES = 4096


def write(folder, four_bit, sizes=SIZES):
    """The model's path, its nodes and its constants. The weights are too large for one proto."""
    path, constants = Path(folder, f"{NAME}{'-4-bit' if four_bit else ''}.onnx"), {}
    with path.with_suffix(".data").open("wb") as data:

        def as_tensor(array, name):
            constants[name] = array
            if array.nbytes <= _INLINE_BYTES:
                return numpy_helper.from_array(array, name)
            tensor = numpy_helper.from_array(array.ravel()[:0], name)
            tensor.ClearField("raw_data")
            tensor.dims[:], tensor.data_location = array.shape, TensorProto.EXTERNAL
            place = {
                "location": Path(data.name).name,
                "offset": data.tell(),
                "length": array.nbytes,
            }
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            array.tofile(data)
            return tensor

        model = decoders.decoder("pytorch", four_bit, sizes, as_tensor)
    path.write_bytes(model.SerializeToString())
    return path, model.graph.node, constants


def example_inputs(sizes=SIZES):
    return decoders.tokens(HELD, 1, sizes=sizes) | decoders.cache(HELD, sizes=sizes)


def weight_bytes(nodes, constants, itemsize):
    """What a token must read: each matrix once, with floats of this size."""
    total = 0
    for node in nodes:
        operands = [constants[name] for name in node.input if name in constants]
        if node.op_type == "MatMul":
            total += sum(x.size * itemsize for x in operands)
        elif node.op_type == "MatMulNBits":
            total += sum(x.nbytes for x in operands)
    return total


def in_torch(nodes, constants, inputs, sizes=SIZES, device="cuda"):
    """A function that gives the logits in float16.

    It has fused norms and attention, a cache with no spare room, and one product each for the
    query, key and value and for the gate.
    """
    import torch
    from torch.nn import functional

    def held(*arrays):
        return torch.cat([torch.from_numpy(x).to(device).half() for x in arrays], dim=-1)

    def operands(kind, slot):
        named = (node.input[slot] for node in nodes if node.op_type == kind)
        return [constants[name] for name in named if name in constants and constants[name].ndim]

    def linear(*arrays):
        return held(*arrays).T.contiguous()

    cos, sin, words = map(held, operands("Gather", 0))
    gains, (*matrices, head) = list(map(held, operands("Mul", 0))), operands("MatMul", 1)
    layers = [
        (linear(q, k, v), linear(out), linear(gate, up), linear(down))
        for q, k, v, out, gate, up, down in zip(*[iter(matrices)] * 7)
    ]
    room = ((0, 0), (0, 0), (0, 1), (0, 0))
    caches = [held(np.pad(inputs[f"past_key_values.{name}"], room)) for name in sizes.caches]
    head, token = linear(head), torch.from_numpy(inputs["input_ids"]).to(device)

    def norm(x, gain):
        return functional.rms_norm(x, [sizes.width], gain, 1e-5)

    def rotated(x):
        first, second = x.chunk(2, dim=-1)
        return x * cos[HELD] + torch.cat([-second, first], dim=-1) * sin[HELD]

    def forward():
        x = functional.embedding(token, words)
        for n, (projections, out, gates, down) in enumerate(layers):
            heads = functional.linear(norm(x, gains[2 * n]), projections)
            heads = heads.view(1, -1, 1, sizes.channels)
            q, k = rotated(heads[:, : -sizes.groups]).split(sizes.heads, dim=1)
            keys, values = caches[2 * n : 2 * n + 2]
            keys[:, :, HELD:], values[:, :, HELD:] = k, heads[:, -sizes.groups :]
            mixed = functional.scaled_dot_product_attention(q, keys, values, enable_gqa=True)
            x = x + functional.linear(mixed.reshape(1, 1, -1), out)
            gate, up = functional.linear(norm(x, gains[2 * n + 1]), gates).chunk(2, dim=-1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        return functional.linear(norm(x, gains[-1]), head)

    return forward

"""Saves the outputs of PyTorch on a GPU, in four arithmetics, for `verdicts.py --outputs FOLDER`.

The ViT has fused attention. The other models run one call to a primitive, as eager PyTorch does,
with data movement, pools and resizing left to NumPy.
"""

import argparse
from pathlib import Path

import gpu_transformers
import numpy as np
import torch
from torch.nn import functional
from verdict_cases import DECODER, SEEDS, VIT, VIT_LAYERS, inputs_for, read

from support.models import FLOAT_MODELS
from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.types import DataLayout
from twinfer.numpy_backend.operators import evaluate

TYPES = {"float32": "float32", "tf32": "float32", "float16": "float16", "bfloat16": "bfloat16"}
_FUNCTIONS = ("add", "sub", "mul", "div", "pow", "sqrt", "exp", "erf", "sigmoid", "tanh")


def on_device(array, dtype):
    tensor = torch.from_numpy(np.array(array)).to("cuda")
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def on_host(tensor):
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


def convolved(op, x, *parameters):
    window, is_last = op.window, op.layout is DataLayout.NHWC
    x = x.movedim(-1, 1) if is_last else x
    x = functional.pad(x, [pad for pair in reversed(window.pads) for pad in pair])
    y = functional.conv2d(
        x, *(*parameters, None)[:2], window.strides, 0, window.dilations, op.groups
    )
    return y.movedim(1, -1) if is_last else y


def in_torch(op, x, *others):
    """The result of arithmetic on floats, or None."""
    match op if x.is_floating_point() else None:
        case ops.Conv():
            return convolved(op, x, *others)
        case ops.MatMul():
            return x @ others[0]
        case ops.BatchNorm(axis=1):
            gain, shift, mean, variance = others
            return functional.batch_norm(x, mean, variance, gain, shift, eps=op.epsilon)
        case ops.Softmax():
            return x.softmax(op.axis)
        case ops.Reduce(ops.Reduction.MEAN):
            return x.mean(op.axes, keepdim=True)
        case ops.Elementwise(Function.CLAMP):
            return x.clamp(*op.parameters)
        case ops.Elementwise(function) if function.label in _FUNCTIONS:
            return getattr(torch, function.label)(x, *others)
    return None


def eager(network, precision):
    dtype = getattr(torch, precision)
    constants = {name: on_device(x, dtype) for name, x in network.constants.items()}

    def run(inputs):
        values = constants | {name: on_device(x, dtype) for name, x in inputs.items()}
        for node in network.nodes:
            operands = [values[name] for name in node.inputs]
            results = [in_torch(node.op, *operands)]
            if results[0] is None:
                results = [
                    on_device(y, dtype) for y in evaluate(node.op, [*map(on_host, operands)])
                ]
            values.update(zip(node.outputs, results))
        return [values[tensor] for tensor in network.outputs.values()]

    return run


def fused_vit(network, precision):
    layers = gpu_transformers.TorchLayers(getattr(torch, precision))
    forward = gpu_transformers.NETWORKS[VIT]
    return lambda inputs: [forward(layers, VIT_LAYERS, on_device(inputs["input"], layers.dtype))]


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=[VIT, DECODER, "model.onnx", *FLOAT_MODELS])
    given = parser.parse_args()
    for name in given.models:
        _, network = read(name)
        every_input, saved = [inputs_for(network, seed) for seed in SEEDS], {}
        for arithmetic, precision in TYPES.items():
            uses_tf32 = arithmetic == "tf32"
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = uses_tf32
            run = (fused_vit if name == VIT else eager)(network, precision)
            for seed, inputs in zip(SEEDS, every_input):
                for at, y in enumerate(run(inputs)):
                    saved[f"PyTorch {arithmetic} {seed} {at}"] = on_host(y)
        np.savez(given.folder / f"{name.removeprefix('zoo:')}.npz", **saved)


if __name__ == "__main__":
    main()

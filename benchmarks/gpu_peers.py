"""The GPU's peers, each as a function that runs once and waits, and the result that it gave."""

import math
import os

import gpu_transformers
import numpy as np

from twinfer.compiler.passes import run_passes
from twinfer.graph import ops

_WARM_UP = 3


def cudnn(network, x, precision, channels_last, compiled=False):
    """PyTorch replaying a CUDA graph, with batch norm folded and cuDNN's search on."""
    import torch

    torch.backends.cudnn.benchmark = True
    dtype, network = _type_for(precision), run_passes(network)

    def on_device(array):
        tensor = torch.from_numpy(np.array(array)).to("cuda", dtype)
        is_image = channels_last and tensor.ndim == 4
        return tensor.contiguous(memory_format=torch.channels_last) if is_image else tensor

    given = {network.inputs[0]: x, **network.constants}
    given = {name: on_device(array) for name, array in given.items()}

    def forward():
        values = dict(given)
        last_reader = {name: node for node in network.nodes for name in node.inputs}
        for node in network.nodes:
            values[node.outputs[0]] = _in_torch(node.op, *(values[name] for name in node.inputs))
            for name in node.inputs:
                if last_reader[name] is node:
                    del values[name]
        return values[next(iter(network.outputs.values()))]

    return as_graph(forward, compiled)


def transformer(name, inputs, precision, compiled=False):
    """PyTorch replaying a CUDA graph, with its fused attention."""
    import torch

    layers = gpu_transformers.TorchLayers(_type_for(precision))
    given = [torch.from_numpy(array).cuda() for array in inputs.values()]
    given = [x.to(layers.dtype) if x.is_floating_point() else x for x in given]
    network = gpu_transformers.NETWORKS[name]
    return as_graph(lambda: network(layers, gpu_transformers.LAYERS, *given), compiled)


def _type_for(precision):
    """TF32 is off unless it is asked for."""
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    return torch.float32 if precision == "tf32" else getattr(torch, precision)


def as_graph(forward, compiled=False):
    """If `compiled`, `torch.compile` first gets its trace, and searches for its best kernels."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    if compiled:
        with torch.no_grad():
            forward()  # The layers copy their weights to the device.
            traced = make_fx(forward)()
        torch.compiler.reset()
        forward = torch.compile(traced, mode="max-autotune-no-cudagraphs", fullgraph=True)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad():
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP):
                forward()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            result = forward()

    def run(keep_alive=forward):
        graph.replay()
        torch.cuda.synchronize()

    run()
    return run, result.float().cpu().numpy()


def _in_torch(op, x, *others):
    """The calls that torchvision's two networks make."""
    from torch.nn import functional

    match op:
        case ops.Conv(window=window):
            pads = [before for before, _ in window.pads]
            return functional.conv2d(x, *others, window.strides, pads, window.dilations, op.groups)
        case ops.MaxPool(window=window):
            pads = [before for before, _ in window.pads]
            return functional.max_pool2d(x, window.kernel, window.strides, pads)
        case ops.Elementwise(function=ops.Function.CLAMP, parameters=(low, high)):
            return x.relu_() if (low, high) == (0, math.inf) else functional.hardtanh_(x, low, high)
        case ops.Elementwise(function=ops.Function.ADD):
            return x + others[0]
        case ops.Reduce(reduction=ops.Reduction.MEAN):
            return functional.adaptive_avg_pool2d(x, 1)
        case ops.Reshape():
            return x.reshape(op.shape)
        case ops.MatMul():
            return x @ others[0]
    raise NotImplementedError(op)


def tinygrad(path, x):
    """Its OpenCL backend without a search, replaying captured launches."""
    os.environ["DEV"] = "CL"
    from tinygrad import Device, Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    runner, given = OnnxRunner(path), Tensor(x).realize()
    forward = TinyJit(lambda x: next(iter(runner({"input": x}).values())).realize())

    def run():
        result = forward(given)
        Device["CL"].synchronize()
        return result

    for _ in range(_WARM_UP):
        run()
    return run, run().numpy(), Device["CL"].device_name

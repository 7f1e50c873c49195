"""Torchvision's architectures as ONNX models with seeded weights, so that peers can run them too.

Each filter has a fixed norm, and each batch norm a gain that makes up for what the activations
take away, so values stay of order 1 at every depth.
"""

import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from twinfer.errors import ModelError
from twinfer.graph.types import Array

if TYPE_CHECKING:
    import onnx

_OPSET = 13
_IR_VERSION = 7
_CLASSES = 1000
_RECTIFIED = math.sqrt(2)
"""The gain that makes up for the half of the power that a ReLU drops."""


class _Layers:
    """Writes layers into a graph. A layer's node and its result share torchvision's name."""

    def __init__(self, graph: "onnx.GraphProto") -> None:
        self._graph = graph
        self._random = np.random.default_rng(0)
        self.channels = {"input": 3}

    def node(self, kind: str, name: str, x: str, *operands: str, **attributes: Any) -> str:
        from onnx import helper

        self._graph.node.append(helper.make_node(kind, [x, *operands], [name], name, **attributes))
        self.channels[name] = self.channels[x]
        return name

    def conv_norm(
        self,
        names: tuple[str, str],
        x: str,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        *,
        groups: int = 1,
        gain: float = _RECTIFIED,
    ) -> str:
        """A convolution and its batch norm, which together scale the signal by about `gain`."""
        conv, norm = names
        deviation = self._uniform(0.5, 2, outputs)
        weights = self._filters(deviation, (self.channels[x] // groups, kernel, kernel))
        self.node(
            "Conv",
            conv,
            x,
            self._constant(f"{conv}.weight", weights),
            kernel_shape=[kernel] * 2,
            strides=[stride] * 2,
            pads=[kernel // 2] * 4,
            group=groups,
        )
        self.channels[conv] = outputs
        statistics = {
            "weight": gain * self._uniform(0.7, 1.3, outputs),
            "bias": gain * self._uniform(-0.1, 0.1, outputs),
            "running_mean": deviation * self._uniform(-0.1, 0.1, outputs),
            "running_var": deviation**2,
        }
        vectors = (self._constant(f"{norm}.{role}", v) for role, v in statistics.items())
        return self.node("BatchNormalization", norm, conv, *vectors)

    def relu6(self, name: str, x: str) -> str:
        low = self._constant(f"{name}.min", np.array(0))
        high = self._constant(f"{name}.max", np.array(6))
        return self.node("Clip", name, x, low, high)

    def classifier(self, name: str, x: str) -> None:
        weights = self._filters(np.ones(_CLASSES, np.float32), (self.channels[x],))
        x = self.node("Flatten", "flatten", self.node("GlobalAveragePool", "avgpool", x))
        parameters = {"weight": weights, "bias": self._uniform(-0.1, 0.1, _CLASSES)}
        operands = (self._constant(f"{name}.{role}", v) for role, v in parameters.items())
        self.node("Gemm", name, x, *operands, transB=1)
        self._graph.node[-1].output[0] = "output"

    def _uniform(self, low: float, high: float, count: int) -> Array:
        return np.asarray(low + (high - low) * self._random.random(count, np.float32))

    def _filters(self, norms: Array, shape: tuple[int, ...]) -> Array:
        rows = self._random.random((len(norms), math.prod(shape)), np.float32)
        rows -= 0.5
        rows *= (norms / np.linalg.norm(rows, axis=1))[:, None]
        return rows.reshape(len(norms), *shape)

    def _constant(self, name: str, array: Array) -> str:
        content = array.astype("<f4", copy=False).tobytes()
        tensor = self._graph.initializer.add(name=name, dims=array.shape, raw_data=content)
        tensor.data_type = tensor.FLOAT
        return name


def _mobilenet_v2(layers: _Layers) -> None:
    def unit(name: str, x: str, outputs: int, *window: int, **options: Any) -> str:
        x = layers.conv_norm((f"{name}.0", f"{name}.1"), x, outputs, *window, **options)
        return layers.relu6(f"{name}.2", x)

    def inverted_residual(name: str, x: str, expansion: int, outputs: int, stride: int) -> str:
        hidden = layers.channels[x] * expansion
        residual = stride == 1 and layers.channels[x] == outputs
        parts = (f"{name}.conv.{index}" for index in itertools.count())
        y = unit(next(parts), x, hidden) if expansion > 1 else x
        y = unit(next(parts), y, hidden, 3, stride, groups=hidden)
        names = (next(parts), next(parts))
        y = layers.conv_norm(names, y, outputs, gain=0.5 if residual else 1)
        return layers.node("Add", f"{name}.add", x, y) if residual else y

    # Each stage's expansion, output channels, repeats and first stride.
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)]
    stages += [(6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    blocks = [
        (expansion, outputs, 1 if repeat else stride)
        for expansion, outputs, repeats, stride in stages
        for repeat in range(repeats)
    ]
    x = unit("features.0", "input", 32, 3, 2, gain=2.5)
    for index, block in enumerate(blocks, 1):
        x = inverted_residual(f"features.{index}", x, *block)
    layers.classifier("classifier.1", unit("features.18", x, 1280))


def _resnet50(layers: _Layers) -> None:
    def bottleneck(name: str, x: str, width: int, stride: int) -> str:
        def names(index: int) -> tuple[str, str]:
            return f"{name}.conv{index}", f"{name}.bn{index}"

        y = layers.node("Relu", f"{name}.relu1", layers.conv_norm(names(1), x, width))
        y = layers.node("Relu", f"{name}.relu2", layers.conv_norm(names(2), y, width, 3, stride))
        y = layers.conv_norm(names(3), y, 4 * width, gain=0.4)
        if layers.channels[x] != 4 * width:
            shortcut = (f"{name}.downsample.0", f"{name}.downsample.1")
            x = layers.conv_norm(shortcut, x, 4 * width, 1, stride, gain=1)
        return layers.node("Relu", f"{name}.relu3", layers.node("Add", f"{name}.add", y, x))

    x = layers.node("Relu", "relu", layers.conv_norm(("conv1", "bn1"), "input", 64, 7, 2))
    x = layers.node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, repeats in enumerate((3, 4, 6, 3)):
        for repeat in range(repeats):
            stride = 2 if stage and not repeat else 1
            x = bottleneck(f"layer{stage + 1}.{repeat}", x, 64 * 2**stage, stride)
    layers.classifier("fc", x)


_ARCHITECTURES: dict[str, Callable[[_Layers], None]] = {
    "mobilenet_v2": _mobilenet_v2,
    "resnet50": _resnet50,
}
NAMES = tuple(_ARCHITECTURES)


def generate(name: str) -> "onnx.ModelProto":
    """A model from `input` [batch, 3, 224, 224] to `output` [batch, 1000]; batch defaults to 1."""
    if name not in _ARCHITECTURES:
        raise ModelError(f"the zoo has no {name!r}; it has {', '.join(NAMES)}")
    from onnx import TensorProto, helper

    from twinfer.importers.from_onnx.reader import DEFAULT_PREFIX

    image = helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 3, 224, 224])
    scores = helper.make_tensor_value_info("output", TensorProto.FLOAT, ["batch", _CLASSES])
    model = helper.make_model(
        helper.make_graph([], name, [image], [scores]),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="twinfer",
    )
    helper.set_model_props(model, {f"{DEFAULT_PREFIX}batch": "1"})
    _ARCHITECTURES[name](_Layers(model.graph))
    return model

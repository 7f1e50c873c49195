"""Models that are fetched or generated: MiniLM, and the light models that ship with onnx."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

MINILM_FILES = ("model.onnx", "model_quantized.onnx")
MINILM_SHAPES = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 128))

LIGHT_MODELS = (
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
)

_LIGHT_FOLDER = Path(onnx.__file__).parent / "backend/test/data/light"
_BRANCH_GAIN = 0.3
"""Keeps a long chain of residual sums from growing."""


def minilm(name):
    """The path of one of `MINILM_FILES`. Outside CI, the test skips if it cannot be fetched."""
    filename = f"onnx/{name.removeprefix('onnx/')}"
    try:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", filename))
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {filename} of MiniLM: {error}")


def minilm_inputs(seed=0):
    """Two sentences of random words, then padding."""
    position = np.arange(128)[None]
    mask = np.int64(position < 100)
    words = np.random.default_rng(seed).integers(1000, 30000, position.shape)
    return dict(zip(MINILM_SHAPES, (words * mask, mask, (position >= 60) * mask)))


def light_model(name, seed=0):
    """One of `LIGHT_MODELS` with random weights: its own are all equal, which hides mix-ups."""
    model = onnx.load(_LIGHT_FOLDER / f"light_{name}.onnx")
    graph = model.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {key: x.shape for key, x in stored.items() if x.dtype == np.float32}
    fills = [node for node in graph.node if node.op_type == "ConstantOfShape"]
    shapes |= {node.output[0]: tuple(stored[node.input[0]]) for node in fills}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    readers = {x: (node, position) for node in nodes for position, x in enumerate(node.input)}

    random = np.random.default_rng(seed)
    weights = {key: x for key, x in stored.items() if key in readers}
    weights |= {
        key: _weight(random, key, s, readers) for key, s in shapes.items() if key in readers
    }
    inputs = [entry for entry in graph.input if entry.name not in stored]
    result = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, name, inputs, graph.output),
        opset_imports=model.opset_import,
        ir_version=7,
    )
    for key in list(weights):
        result.graph.initializer.append(numpy_helper.from_array(weights.pop(key), key))
    return result


def _weight(random, name, shape, readers):
    """Values of the size that suits the node which reads them."""
    node, position = readers[name]
    layout = shape
    while node.op_type in ("Reshape", "Unsqueeze"):
        layout = [extent for extent in shape if extent != 1]
        node, position = readers[node.output[0]]
    values = random.random(shape, np.float32)
    values -= 0.5
    role = node.op_type, position
    if role in (("Conv", 1), ("Gemm", 1)):
        values *= math.sqrt(20 / math.prod(layout[1:]))
    elif role in (("BatchNormalization", 1), ("BatchNormalization", 4), ("Mul", 1)):
        values = 1 + values / 2
        ends_branch = node.output[0] in readers and readers[node.output[0]][0].op_type == "Sum"
        values *= _BRANCH_GAIN if ends_branch and position == 1 else 1
    else:
        values /= 5
    return values

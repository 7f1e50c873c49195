"""ONNX models of any number of nodes, in the forms that make a walk quadratic or deep."""

import itertools

import numpy as np
from onnx.helper import make_node

from support.onnx_models import make_model
from support.operands import noise

SHAPE = (1, 4, 4, 4)


class _Graph:
    def __init__(self):
        self.nodes, self.constants = [], {}

    def add(self, kind, *inputs, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(make_node(kind, inputs, [name], **attributes))
        return name

    def constant(self, array):
        name = f"c{len(self.constants)}"
        self.constants[name] = array
        return name

    def conv(self, x):
        """Half a rotation of the channels, so that values neither die nor overflow."""
        return self.add("Conv", x, self.constant(_ROTATION))

    def model(self, *outputs):
        return make_model(self.nodes, {"x": SHAPE}, outputs, self.constants)


_ROTATION = np.float32(np.linalg.qr(noise(4, 4))[0]).reshape(4, 4, 1, 1)


def fused_chain(count):
    graph, x = _Graph(), "x"
    for kind in itertools.islice(itertools.cycle(["Abs", "Neg"]), count):
        x = graph.add(kind, x)
    return graph.model(x)


def counting_chain(count):
    """Every addition rounds the same way."""
    graph, x = _Graph(), "x"
    step = graph.constant(np.float32(0.001))
    for _ in range(count):
        x = graph.add("Add", x, step)
    return graph.model(x)


def unfusable_chain(count):
    graph, x = _Graph(), "x"
    for _ in range(count // 2):
        x = graph.add("Softmax", graph.conv(x), axis=1)
    return graph.model(x)


def residual_ladder(count):
    graph, x = _Graph(), "x"
    for _ in range(count // 3):
        x = graph.add("Tanh", graph.add("Add", graph.conv(x), x))
    return graph.model(x)


def joined_fan(count):
    graph = _Graph()
    return graph.model(graph.add("Concat", *(graph.conv("x") for _ in range(count - 1)), axis=0))


def summed_fan(count):
    graph = _Graph()
    return graph.model(graph.add("Sum", *(graph.add("Tanh", "x") for _ in range(count - 1))))


def open_fan(count):
    graph = _Graph()
    return graph.model(*(graph.conv("x") for _ in range(count)))


def split_fan(count):
    parts = [f"p{i}" for i in range(count - 1)]
    graph = _Graph()
    graph.nodes.append(make_node("Split", ["x"], parts, num_outputs=len(parts)))
    outputs = [graph.add("Abs", part) for part in parts]
    return make_model(graph.nodes, {"x": [len(parts), 16]}, outputs)


def many_inputs(count):
    graph, names = _Graph(), [f"x{i}" for i in range(count)]
    outputs = [graph.add("Abs", name) for name in names]
    return make_model(graph.nodes, dict.fromkeys(names, (16,)), outputs)


def nested_joins(count):
    """Each concat could be a window on the next."""
    graph = _Graph()
    x = graph.add("ReduceMax", "x")
    for _ in range(count // 2):
        x = graph.add("Concat", x, graph.add("ReduceMax", "x"), axis=0)
    return graph.model(x)


def moving_chain(count):
    graph, x = _Graph(), "x"
    shapes = [graph.constant(np.int64(shape)) for shape in ([1, 2, 8, 4], SHAPE)]
    for turn in range(count // 3):
        x = graph.add("Transpose", graph.add("Abs", x), perm=[0, 2, 3, 1])
        x = graph.add("Reshape", x, shapes[turn % 2])
    return graph.model(x)


def folded_chain(count):
    """Every node folds into the convolution at its head."""
    graph = _Graph()
    x, sign = graph.conv("x"), graph.constant(np.float32(-1))
    for _ in range(count - 1):
        x = graph.add("Mul", x, sign)
    return graph.model(x)


TIMED = [fused_chain, unfusable_chain, residual_ladder, summed_fan, joined_fan, split_fan]
GRAPHS = [*TIMED, counting_chain, open_fan, many_inputs, moving_chain, folded_chain]

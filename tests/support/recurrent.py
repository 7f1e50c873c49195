"""Recurrent layers of any length, as ONNX models."""

import numpy as np

from support.onnx_models import single_node
from support.operands import Input

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(kind, steps, batch=1, hidden=16, lengths=None, **attributes):
    """A model of one layer, whose input is as wide as its state, and that model's inputs."""
    rng, rows = np.random.default_rng(0), GATES[kind] * hidden
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    w, r = np.float32(rng.standard_normal((2, count, rows, hidden)) / hidden**0.5)
    bias = np.float32(rng.standard_normal((count, 2 * rows)) / 4)
    x = np.float32(rng.standard_normal((steps, batch, hidden)))
    operands = [Input(x), w, r, bias, lengths and Input(np.int32(lengths))]
    outputs = 3 if kind == "LSTM" else 2
    return single_node(kind, *operands, outputs=outputs, hidden_size=hidden, **attributes)

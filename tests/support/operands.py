"""Operands for generated models, and the comparison of an imported model with a peer."""

from dataclasses import dataclass

import numpy as np

from twinfer.numpy_backend.operators import evaluate_network


@dataclass(frozen=True)
class Input:
    """An operand that arrives at run time. A bare array is a constant."""

    array: np.ndarray


def noise(*shape):
    """Normal float32 values that depend only on the shape."""
    return np.asarray(np.random.default_rng([1, *shape]).standard_normal(shape), np.float32)


def data(*shape):
    return Input(noise(*shape))


def floats(*values):
    return np.array(values, np.float32)


def outputs_of(network, inputs):
    values = evaluate_network(network, inputs)
    return {name: values[network.outputs[name]] for name in network.model_outputs}


def assert_same_outputs(actual, expected, rtol=2e-5, atol=2e-5):
    """The default tolerance covers a peer's float32 sums of a few hundred terms of order 1."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], wanted, rtol, atol, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(actual[name], wanted, name, strict=True)

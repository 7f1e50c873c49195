"""Default inputs keep a network finite where some range of values does."""

import numpy as np
import pytest

from support.checking import Sketch
from twinfer import ops
from twinfer.numpy_backend.operators import evaluate_network
from twinfer_harness.inputs.generated import generate_inputs
from twinfer_harness.inputs.noise import noise


def number(s, value):
    return s.constant(np.float32(value))


def between_five_and_six(s):
    x = s.x(50)
    above, below = s.f("sub", x, number(s, 5)), s.f("sub", number(s, 6), x)
    return s.f("mul", s.f("log", above), s.f("sqrt", below))


NETWORKS = {
    "positive": lambda s: s.f("log", s.x(50)),
    "negative": lambda s: s.f("sqrt", s.f("neg", s.x(50))),
    "above one": lambda s: s.f("log", s.f("log", s.x(50))),
    "large": lambda s: s.f("log", s.f("sub", s.x(50), number(s, 300))),
    "small": lambda s: s.f("exp", s.f("mul", s.x(50), number(s, 5000))),
    "small in half": lambda s: s.f("exp", s.f("mul", s.x(50, dtype="f2"), s.constant(np.half(50)))),
    "an interval": between_five_and_six,
    "one above another": lambda s: s.f("sqrt", s.f("sub", s.x(50), s.x(50))),
    "a product": lambda s: s.f("log", s.f("mul", s.x(50), s.x(50))),
    "a count": lambda s: s.f("div", s.x(50), s.add(ops.Cast(np.dtype("f")), s.x(50, dtype="i4"))),
    "a scalar": lambda s: s.f("log", s.f("neg", s.x())),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_every_tensor_is_finite_and_the_seed_settles_it(name):
    s = Sketch()
    network = s.done(NETWORKS[name](s))
    first, again, other = (generate_inputs(network, seed) for seed in (0, 0, 1))
    assert all(np.isfinite(x).all() for x in evaluate_network(network, first).values())
    for key, x in first.items():
        assert (x.shape, x.dtype) == (network.types[key].shape, network.types[key].dtype)
        assert np.array_equal(x, again[key])
        assert not np.array_equal(x, other[key])


def test_only_the_inputs_that_need_it_leave_the_noise():
    s = Sketch()
    plain, hopeless, positive = s.x(50), s.x(50), s.x(50)
    masked = s.f("add", plain, s.constant(np.float32([0, -np.inf] * 25)))
    never = s.f("log", s.f("neg", s.f("abs", hopeless)))
    network = s.done(masked, never, s.f("log", positive))
    inputs, usual = generate_inputs(network, 0), noise(network, 0)
    assert [np.array_equal(inputs[x], usual[x]) for x in network.inputs] == [True, True, False]
    assert inputs[positive].min() > 0

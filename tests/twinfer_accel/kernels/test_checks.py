"""A check is left out only where it cannot fail."""

import itertools

import numpy as np
import pytest

import twinfer
from support.checking import Sketch
from twinfer import ops
from twinfer.compiler.pipeline import make_plan
from twinfer.numpy_backend.operators import evaluate_network
from twinfer_accel.kernels.ranges import range_of

EVERY_BYTE = np.arange(-128, 128, dtype=np.int8)


def groups_of(network, precision="float32"):
    backend = twinfer.backend("opencl", "emulated")
    optimized = twinfer.optimize(network, [backend], options=twinfer.Options(precision=precision))
    return [step.group for step in make_plan(optimized).steps if step.group]


def is_checked(network, precision="float32"):
    groups = groups_of(network, precision)
    return any("status" in group.context.backend.write_code(group) for group in groups)


@pytest.mark.parametrize(("offset", "checked"), [(128, False), (129, True), (-129, True)])
def test_a_table_of_every_byte_needs_no_check(offset, checked):
    s = Sketch()
    wide = s.add(ops.Cast(np.dtype("int32")), s.x(5, dtype="int8"))
    position = s.f("add", wide, s.constant(np.int32(offset)))
    assert is_checked(s.done(s.add(ops.Gather(0), s.w(256), position))) == checked


@pytest.mark.parametrize(("divisors", "checked"), [([-3, 3], False), ([0, 3], True)])
def test_a_constant_divisor_needs_a_check_only_for_a_zero(divisors, checked):
    s = Sketch()
    quotient = s.f("div", s.x(2, dtype="int64"), s.constant(np.array(divisors)))
    assert is_checked(s.done(quotient)) == checked


@pytest.mark.parametrize(("high", "checked"), [(6, False), (np.inf, True)])
def test_a_clamped_half_needs_no_check(high, checked):
    s = Sketch()
    clamped = s.f("clamp", s.add(ops.MatMul(), s.x(2, 4), s.w(4, 4)), parameters=(0, high))
    network = s.done(s.add(ops.MatMul(), clamped, s.w(4, 4)))
    assert is_checked(network, "float16") == checked
    assert not is_checked(network)


def test_a_range_holds_every_value_though_integers_wrap():
    s = Sketch()
    x = s.input("x", (256,), "int8")
    for dtype, (low, high), function in itertools.product(
        ["int8", "uint8", "int16"], [(-9.5, 20), (100, 1e9), (5, -5)], ["add", "sub", "mul"]
    ):
        cast = s.add(ops.Cast(np.dtype(dtype)), s.f("clamp", x, parameters=(low, high)))
        y = s.f(function, cast, s.constant(np.array(29, dtype)))
        s.output(s.add(ops.Reduce(ops.Reduction.SUM, (1,)), s.add(ops.Broadcast((3, 256)), y)))
        s.output(y)
    network = s.build()
    values = evaluate_network(network, {"x": EVERY_BYTE})
    graph = groups_of(network)[0].policy.graph
    for name in values.keys() & graph.context.ids.keys():
        low, high = range_of(graph, graph.context.ids[name])
        assert low <= values[name].min() <= values[name].max() <= high, name

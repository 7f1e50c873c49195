"""Concats and splits as windows, padded plans, the step order and lifetimes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import twinfer
from support.handles import NEGATE, ramp
from support.networks import MATMUL, run, variant
from twinfer import MemorySource, NetworkBuilder, Options, Padding, Quantization, ops
from twinfer.compiler.pipeline import make_plan

ABS = ops.Elementwise(ops.Function.ABS)
X = ramp(2, 2, start=-2)


def plan_of(builder, backends, options=None, **imports):
    return make_plan(
        twinfer.optimize(builder.build(), backends, options=options), **imports, builds=False
    )


def parents(plan):
    return {name: tensor.parent for name, tensor in plan.tensors.items() if tensor.parent}


def padded(backend, padding):
    """A backend whose elementwise kernels want `padding` around their tensors."""

    def wanted(self, group):
        is_elementwise = isinstance(group.components[0].op, ops.Elementwise)
        return dict.fromkeys((*group.inputs, *group.outputs) if is_elementwise else (), padding)

    return variant(backend, padding=wanted)


def two_parts():
    builder = NetworkBuilder()
    x = builder.input("x", (2, 2))
    builder.add(NEGATE, x, name="a")
    builder.add(ABS, x, name="b")
    return builder


def joined(axis):
    builder = two_parts()
    builder.output(builder.add(ops.Concat(axis), "a", "b", name="y"))
    return builder


def halved(axis, quantization=None):
    builder = NetworkBuilder()
    x = builder.input("x", (2, 2), quantization=quantization)
    for part in builder.add_many(ops.Split(axis, (1, 1)), x, names=["a", "b"]):
        builder.output(builder.add(NEGATE, part))
    return builder


@pytest.mark.parametrize("axis", [0, 1])
def test_concat_inputs_are_windows_and_no_kernel_runs(backend, axis):
    plan, (y,) = run(joined(axis).build(), [backend], X)
    assert parents(plan) == {"a": "y", "b": "y"}
    assert [step.kind.value for step in plan.steps if step.label == "Concat"] == ["view"]
    assert_array_equal(y, np.concatenate([-X, abs(X)], axis))


@pytest.mark.parametrize("axis", [0, 1])
def test_split_outputs_are_windows(backend, axis):
    plan, parts = run(halved(axis).build(), [backend], X)
    assert parents(plan) == {"a": "x", "b": "x"}
    assert_array_equal(parts, np.split(-X, 2, axis))


def nested_concats():
    builder = two_parts()
    builder.add(ops.Concat(0), "a", "b", name="inner")
    builder.add(MATMUL, builder.input("tall", (4, 2)), "x", name="c")
    builder.output(builder.add(ops.Concat(1), "c", "inner", name="y"))
    return builder


def test_concats_nest(backend):
    plan, (y,) = run(nested_concats().build(), [backend], X, ramp(4, 2))
    assert parents(plan) == {"a": "inner", "b": "inner", "inner": "y", "c": "y"}
    assert_array_equal(y, np.hstack([ramp(4, 2) @ X, np.vstack([-X, abs(X)])]))


@pytest.mark.parametrize(
    "second",
    [
        lambda builder: "x",
        lambda builder: "a",
        lambda builder: builder.constant(X),
        lambda builder: builder.output("b") or "b",
        lambda builder: builder.output(builder.add(MATMUL, "b", "x")) or "b",
        lambda builder: builder.add_many(ops.Split(0, (1, 1)), "b")[0],
        lambda builder: builder.add(
            NEGATE, builder.input("q", (2, 2), quantization=Quantization((0.5,), (0,)))
        ),
    ],
    ids=["input", "repeated", "constant", "output", "other reader", "split", "quantization"],
)
def test_one_unfit_concat_input_means_no_windows(backend, second):
    builder = two_parts()
    builder.output(builder.add(ops.Concat(0), "a", second(builder), name="y"))
    assert "y" not in parents(plan_of(builder, [backend])).values()


def test_no_windows_without_support_across_backends_or_on_caller_memory(backend):
    def refusal(self, node, network):
        return "no" if node.op == ABS else None

    assert not parents(plan_of(joined(0), [variant(backend, supports_sub_tensors=False)]))
    assert not parents(plan_of(joined(0), [backend], Options(sub_tensors=False)))
    assert not parents(plan_of(joined(0), [backend], imports_outputs=True))
    assert not parents(plan_of(halved(0), [backend], imports_inputs=True))
    mixed = plan_of(joined(0), [variant(backend, refusal=refusal), twinfer.backend("reference")])
    assert "b" not in parents(mixed)


@pytest.mark.parametrize("make", [joined, halved])
@pytest.mark.parametrize(("axis", "padding"), [(0, Padding(top=1)), (1, Padding(right=2))])
def test_padding_rules_out_windows_only_on_the_cut_axis(backend, make, axis, padding):
    backends = [padded(backend, padding)]
    assert not parents(plan_of(make(axis), backends))
    plan = plan_of(make(1 - axis), backends)
    assert plan.tensors[parents(plan)["a"]].info.padding == padding


def test_padding_counts_through_nested_windows(backend):
    backends = [padded(backend, Padding(left=1))]
    assert parents(plan_of(nested_concats(), backends)) == {"a": "inner", "b": "inner"}
    builder = NetworkBuilder()
    left, right = builder.add_many(ops.Split(1, (1, 1)), builder.input("x", (2, 2)))
    builder.output(left)
    for part in builder.add_many(ops.Split(0, (1, 1)), right, names=["a", "b"]):
        builder.output(builder.add(NEGATE, part))
    plan = plan_of(builder, backends)
    assert plan.tensors["a"].root != "x"


@pytest.mark.parametrize("source", [None, MemorySource.MALLOC])
def test_a_padded_plan_runs_and_never_pads_caller_memory(backend, source):
    runtime, y = padded(backend, Padding(0, 2, 0, 1)).create_runtime(), np.zeros((4, 2), np.float32)
    network_id = runtime.load_network(joined(0).build(), source, source)
    tensors = runtime.get_plan(network_id).tensors
    assert [tensors[name].info.strides[0] for name in "xay"] == ([8, 20, 8] if source else [20] * 3)
    runtime.enqueue_workload(network_id, {0: X}, {0: y})
    assert_array_equal(y, np.vstack([-X, abs(X)]))


def test_the_default_order_is_by_depth_then_insertion():
    builder = NetworkBuilder()
    x = builder.input("x", (2, 2))
    builder.output(builder.add(MATMUL, x, builder.constant(X), name="a"))
    builder.add(MATMUL, "a", "a", name="b")
    builder.add(MATMUL, x, x, name="c")
    builder.output(builder.add(MATMUL, "b", builder.input("late", (2, 2)), name="d"))
    builder.output(builder.add(MATMUL, "c", "c", name="e"))
    plan = plan_of(builder, [twinfer.backend("reference")])
    assert [step.outputs for step in plan.steps] == [
        *[(name,) for name in ("x", "late", "a", "c", "b", "e", "d")],
        *[()] * 3,
    ]


def test_a_root_lives_from_the_first_write_to_the_last_read_of_any_window(backend):
    builder = joined(0)
    builder.input("unread", (17,))
    runtime = backend.create_runtime()
    options = Options(fusion=False)
    network_id = runtime.load_network(twinfer.optimize(builder.build(), [backend], options=options))
    profile = runtime.create_memory_profile(network_id)
    assert [(b.start_of_life, b.end_of_life, b.mem_size, b.index) for b in profile] == [
        (0, 3, 64, 0),
        (1, 1, 128, 1),
        (2, 5, 64, 2),
    ]

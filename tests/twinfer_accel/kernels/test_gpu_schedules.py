"""Every kind of GPU schedule, at sizes that no tile divides.

On the emulated GPU, NVIDIA's instructions are spelled in portable C.
"""

import numpy as np
import pytest

import twinfer
from support import warps
from support.checking import Sketch, assert_agrees
from support.gpu_bench import Bench
from twinfer import DataLayout, ops
from twinfer.compiler.options import options_for
from twinfer_accel.devices import probe
from twinfer_accel.devices.program import Program
from twinfer_accel.execution import building
from twinfer_accel.execution.grid import GridKernel
from twinfer_accel.kernels.code import Code
from twinfer_accel.kernels.gpu import ptx
from twinfer_harness.diffs.check import check
from twinfer_harness.verdict import Verdict

SAME = ((1, 1), (1, 1))


@pytest.fixture
def bench(gpu_device, monkeypatch):
    return Bench(twinfer.backend("opencl", gpu_device), monkeypatch)


def floats():
    s = Sketch()
    x = s.x(2, 5, 7, 24)
    return s.done(
        s.relu(s.conv(x, 36, (3, 3), pads=SAME)),
        s.conv(s.x(1, 3, 9, 11), 18, (3, 3), layout="NCHW", strides=(2, 2), pads=SAME),
        s.add(ops.MatMul(), s.x(3, 17, 44), s.x(3, 44, 21)),
    )


def halves():
    s = Sketch()
    x = s.conv(s.x(1, 5, 7, 4), 24, (1, 1))
    y = s.conv(x, 20, (3, 3), pads=SAME)
    z = s.add(ops.Reshape((35, 20)), s.f("add", s.conv(y, 20, (1, 1)), y))
    right = s.f("sigmoid", s.x(20, 24))
    return s.done(s.add(ops.Softmax(1), s.add(ops.MatMul(), z, right)))


def integers():
    s, sums = Sketch(), []
    for dtype, zero, low, depth, taps in (
        ("uint8", 131, -55, 16, 3),
        ("int8", -7, -128, 48, 1),
        ("int8", 0, -250, 6, 3),
    ):
        window = ops.Window((taps, taps), pads=((taps // 2,) * 2,) * 2)
        weights = s.random.integers(low, low + 256, (10, depth, taps, taps)).astype(np.int16)
        op = ops.Conv(window, 1, DataLayout.NHWC, zero_point=zero)
        sums.append(s.add(op, s.x(1, 4, 5, depth, dtype=dtype), s.constant(weights)))
    return s.done(*sums)


def depthwise():
    s = Sketch()
    return s.done(
        s.conv(s.x(2, 9, 5, 8), 8, (3, 3), groups=8, pads=SAME),
        s.conv(s.x(1, 11, 9, 6), 6, (3, 2), groups=6, strides=(2, 1), dilations=(1, 2), pads=SAME),
    )


def rows():
    s = Sketch()
    norm = s.add(ops.Normalize((1, 2), 1e-5), s.x(3, 6, 28))
    return s.done(
        s.add(ops.Softmax(1), s.x(5, 197)),
        s.f("mul", norm, s.w(28)),
        s.add(ops.Softmax(0), s.x(1100, 3)),
        s.add(ops.Reduce(ops.Reduction.MAX, (1,)), s.x(7, 72, dtype="int8")),
        s.add(ops.Reduce(ops.Reduction.MEAN, (1, 2)), s.x(2, 5, 9, 11)),
    )


def seeds(quick, full):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.full) for n in range(quick, full))]


@pytest.mark.parametrize("seed", seeds(1, 4))
@pytest.mark.parametrize("network", [floats, depthwise, pytest.param(rows, marks=pytest.mark.full)])
def test_portable_schedules(bench, network, seed):
    assert_agrees(network(), bench.portable().picking(seed).backend)
    assert bench.kinds() <= {"portable", "depthwise", "rows"}


@pytest.mark.parametrize("seed", seeds(1, 4))
def test_asynchronous_copies_and_split_sums(bench, seed):
    bench.with_ptx().picking(seed, lambda tile: tile.splits > 1 or seed % 2)
    assert_agrees(floats(), bench.backend)
    assert "scalar+async" in bench.kinds()
    assert seed % 2 or any(tile.splits > 1 for tile in bench.chosen)


@pytest.mark.parametrize("seed", seeds(0, 3))
def test_tensor_cores(bench, seed):
    backend = bench.with_ptx().picking(seed).backend
    assert_agrees(halves(), backend, options=options_for([backend], "float16"))
    assert {"tensor_cores", "tensor_cores+async"} <= bench.kinds()


@pytest.mark.parametrize("seed", seeds(1, 3))
def test_four_bytes_at_once(bench, seed):
    assert_agrees(integers(), bench.with_ptx().picking(seed).backend)
    assert bench.kinds() == {"dot4", "dot4+async"}


@pytest.mark.full
def test_a_copy_that_is_not_waited_for_is_caught(monkeypatch):
    bench, line = Bench(twinfer.backend("opencl", "emulated"), monkeypatch), Code.line
    monkeypatch.setattr(Code, "line", lambda code, x: x.startswith("AWAIT") or line(code, x))
    assert check(floats(), bench.with_ptx().backend).verdict is Verdict.DISAGREE


def test_siblings_share_a_kernel_and_keep_their_epilogues(bench):
    s = Sketch()
    x, tokens = s.x(1, 4, 5, 8), s.x(2, 3, 10)
    first = s.relu(s.conv(x, 5, (1, 1)))
    heads = [s.add(ops.MatMul(), tokens, s.w(10, n)) for n in (6, 4)]
    network = s.done(
        s.add(ops.Concat(3), first, s.f("sigmoid", s.conv(x, 8, (1, 1)))),
        s.f("add", s.conv(x, 3, (1, 1)), s.x(1, 4, 5, 3)),
        s.add(ops.Transpose((2, 0, 1)), heads[0]),
        heads[1],
    )
    steps = assert_agrees(network, bench.backend).plan.steps
    assert max(step.label.count("Conv") for step in steps) == 3
    assert max(step.label.count("MatMul") for step in steps) == 2


@pytest.mark.parametrize(
    ("count", "launches"), [(5, 1), pytest.param(70, 3, marks=pytest.mark.full)]
)
def test_the_parts_of_a_concat_share_launches(bench, count, launches):
    s = Sketch()
    parts = [s.x(5, 13, (4, 3, 0, 8, 1)[i % 5] + i // 5) for i in range(count)]
    network = s.done(s.add(ops.Concat(2), *parts))
    assert_agrees(network, bench.backend)
    (group,) = (
        x.group for x in twinfer.load(network, bench.backend).compiled.plan.steps if x.group
    )
    assert len(list(building.generate(group, bench.backend.device.target))) == launches


def test_a_small_gate_runs_within_the_convolution_that_reads_it(bench):
    s = Sketch()
    gated, other = (s.f("mul", s.x(2, 3, 5, 12), s.x(2, 1, 1, 12)) for _ in range(2))
    network = s.done(s.conv(s.relu(gated), 7, (1, 1)), s.conv(other, 7, (3, 3)))
    labels = {step.label for step in assert_agrees(network, bench.backend).plan.steps}
    assert {"Mul+Clamp+Conv", "Mul", "Conv"} <= labels


def test_a_sibling_waits_for_what_its_epilogue_reads(bench):
    s = Sketch()
    x = s.x(1, 3, 3, 4)
    later = s.add(ops.Softmax(3), s.conv(x, 4, (1, 1)))
    network = s.done(s.f("mul", later, s.conv(x, 4, (1, 1))))
    assert_agrees(network, bench.backend)


def test_a_tensor_may_start_anywhere_in_its_buffer(bench):
    """Kernels read whole vectors, unless they are bound to a tensor that is not aligned."""
    s, backend = Sketch(), bench.backend
    network = s.done(s.f("neg", s.x(8)))
    model = twinfer.load(network, backend).compiled
    (step,) = (step for step in model.plan.steps if step.group)
    (work,) = backend.workload_factory.create_workloads([step.group])
    factory = backend.tensor_handle_factory
    parent = factory.create_tensor_handle(twinfer.TensorInfo((20,), "float32"), False)
    source, result = (factory.create_sub_tensor_handle(parent, (8,), (at,)) for at in (1, 11))
    parent.allocate()
    with parent.mapped() as elements:
        elements[:] = np.arange(20)
    stream = backend.create_stream()
    work.bind(twinfer.WorkingMemDescriptor([source], [result]), stream)()
    stream.finish()
    with parent.mapped() as elements:
        assert elements.tolist() == [*range(11), *range(-1, -9, -1), 19]


@pytest.mark.full
@pytest.mark.parametrize("feature", ptx.DEFINITIONS)
def test_the_probe_wants_the_right_values(monkeypatch, feature):
    context = twinfer.backend("opencl", "emulated").device.context
    monkeypatch.setattr(probe, "_KERNEL", probe._KERNEL.replace("{{\n", "{" + warps.STATE, 1))
    monkeypatch.setitem(ptx.DEFINITIONS, feature, warps.DEFINITIONS[feature])
    assert probe.passes(context, feature)
    monkeypatch.setitem(
        probe._BODIES, feature, probe._BODIES[feature] + "found[lane].s1 += lane == 9;"
    )
    assert not probe.passes(context, feature)
    monkeypatch.setitem(ptx.DEFINITIONS, feature, "")
    assert not probe.passes(context, feature)


def test_a_kernel_is_written_again_if_its_build_allows_fewer_items(bench, monkeypatch):
    monkeypatch.setattr(Program, "largest_group", lambda program, name: 24)
    sizes, launcher = [], GridKernel.launcher
    monkeypatch.setattr(
        GridKernel,
        "launcher",
        lambda x, *rest: sizes.append(x.kernel.group_size) or launcher(x, *rest),
    )
    s = Sketch()
    network = s.done(s.add(ops.Softmax(1), s.add(ops.MatMul(), s.x(33, 40), s.w(40, 70))))
    assert_agrees(network, bench.backend)
    assert 1 < max(sizes) <= 24

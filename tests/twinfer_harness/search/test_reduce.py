"""`twinfer reduce`: how small a case gets, and the test that it writes."""

import runpy
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import twinfer
from support import reference_faults
from support.command_line import save_model
from twinfer import ops
from twinfer_accel.execution import workload
from twinfer_harness.isolation import Checker, Job
from twinfer_harness.search.case import Case
from twinfer_harness.search.fuzz.generator import fuzz_case
from twinfer_harness.search.reduce import axes
from twinfer_harness.search.reduce.script import write_test
from twinfer_harness.search.reduce.search import Reducer
from twinfer_harness.search.symptom import Symptom

TEST = "test_the_backend_agrees_with_the_reference"
HOSTILE_NAME = '"""\nraise SystemExit # \'\\ {x} \x1b[31m é' + "/long" * 30


def reduced(network, fault, inputs=None, run=Job.run, seconds=60):
    reducer = Reducer(Job(network, "reference", inputs=inputs, context=fault), run)
    assert reducer.reduce(seconds) == bool(seconds)
    return reducer


def written(path, case):
    """The case that the file builds."""
    write_test(path, case, Job(case.network, "reference"), Symptom("value", ""))
    return Case(*runpy.run_path(path)["build"]())


def assert_same(ours, theirs):
    def contents(case):
        leaves = {name: (x.dtype, x.shape, x.tobytes()) for name, x in case.leaves.items()}
        return case.network.nodes, {**case.network.types}, {**case.network.outputs}, leaves

    assert contents(ours) == contents(theirs)


def assert_ruff_clean(folder, *commands):
    pytest.importorskip("ruff", reason="ruff is not installed")
    for command in commands:
        words = [sys.executable, "-m", "ruff", *command, "--no-cache", "--config", "pyproject.toml"]
        ruff = subprocess.run([*words, folder], capture_output=True, text=True)
        assert ruff.returncode == 0, ruff.stdout


def test_reduction_shrinks_shapes_as_well_as_nodes():
    builder, random = twinfer.NetworkBuilder(), np.random.default_rng(0)
    x = builder.input("x", (2, 16, 40, 40))
    for outputs in 32, 45, 16:
        shape = outputs, builder.types[x].shape[1], 3, 3
        weights = builder.constant(random.standard_normal(shape, "float32") / 8)
        x = builder.add(ops.Conv(ops.Window((3, 3), pads=((1, 1), (1, 1)))), x, weights)
        x = builder.add(ops.Elementwise(ops.Function.TANH), x)
    builder.output(x)
    network = reduced(builder.build(), reference_faults.dropped_channel_tail).case.network
    assert [t.shape for t in network.types.values()] == [(1, 1, 1, 1), (9, 1, 1, 1), (1, 9, 1, 1)]


def test_the_written_test_fails_until_the_fault_is_mended(twinfer_command, tmp_path):
    model = save_model(tmp_path / "model.onnx", names=("first", HOSTILE_NAME, "third"))
    path = tmp_path / "test_tail.py"
    with reference_faults.dropped_channel_tail():
        arguments = "--backend", "reference", "--output", path, "--in-process"
        outcome = twinfer_command("reduce", model, *arguments)
        script = runpy.run_path(path)
        with pytest.raises(AssertionError, match="outside the bound"):
            script[TEST]()
    script[TEST]()
    assert outcome.status == 1
    assert "Reduced to 1 node, largest tensor 9 " in outcome.out
    assert script["build"]()[0].nodes[0].origin == (HOSTILE_NAME,)
    assert_ruff_clean(path, ["check"], ["format", "--diff"])


def test_a_model_that_agrees_is_left_alone(twinfer_command, model_file, tmp_path):
    path = tmp_path / "test_nothing.py"
    outcome = twinfer_command("reduce", model_file, "--backend", "reference", "--output", path)
    assert (outcome.status, path.exists()) == (0, False)
    assert "nothing to reduce" in outcome.out


def test_a_fault_of_one_value_keeps_that_value():
    builder = twinfer.NetworkBuilder()
    builder.output(builder.add(ops.Elementwise(ops.Function.ABS), builder.input("x", (37, 50))))
    x = np.ones((37, 50), "float32")
    x[29, 41] = np.nan

    def loses_nan():
        return reference_faults.changing(ops.Elementwise, lambda op, x, y: np.nan_to_num(y, False))

    (kept,) = reduced(builder.build(), loses_nan, {"x": x}).case.inputs["x"].flat
    assert np.isnan(kept)


def test_a_failure_to_load_is_reduced(model_file):
    case = reduced(twinfer.read_model(model_file), reference_faults.uncompilable_convolution).case
    assert (len(case.network.nodes), case.largest) == (1, 1)


def test_out_of_time_the_case_still_fails(model_file):
    network = twinfer.read_model(model_file)
    assert (
        reduced(network, reference_faults.dropped_channel_tail, seconds=0).case.network is network
    )


def test_every_operator_shrinks():
    stubborn = set()
    for seed in range(25):
        whole = Case(*fuzz_case(seed))
        for node in whole.network.nodes:
            case, before = whole.cut_to([node]), None
            while before is None or case.elements < before.elements:
                before = case
                for dimension in axes.dimensions(case.network):
                    if axes.extent(case.network, dimension[0]) > 9:
                        with suppress(twinfer.GraphError):
                            case = axes.shortened(case, dimension, range(9))
                        with suppress(twinfer.GraphError):
                            case = axes.shortened(case, dimension, range(4))
            if max(max(x.shape, default=0) for x in case.leaves.values()) > 36:
                stubborn.add(str(node.op))
    assert not stubborn


def test_any_case_is_written_to_the_bit(tmp_path):
    for seed in range(25):
        case = Case(*fuzz_case(seed))
        assert_same(written(tmp_path / f"test_{seed}.py", case), case)
    assert_ruff_clean(tmp_path, ["check"], ["format", "--diff"])


def test_odd_bits_and_quantization_are_written(tmp_path):
    builder, scaled = twinfer.NetworkBuilder(), twinfer.Quantization((0.1,), (3,))
    odd = np.array([0x7FC00123, 0xFFC00000, 0x80000000, 1, 0xFF800000], "uint32").view("float32")
    builder.output(builder.constant(odd))
    builder.output(builder.constant(odd[1:]))
    y = builder.add(ops.Cast(np.dtype("int8")), builder.input("x", (), "uint8", scaled))
    builder.set_quantization(y, twinfer.Quantization((0.5,), (0,)))
    builder.output(y)
    case = Case(builder.build(), {"x": np.array(200, "uint8")})
    assert_same(written(tmp_path / "test_odd.py", case), case)


@pytest.mark.full
def test_a_crash_is_reduced_to_a_test_that_survives_it(model_file, tmp_path):
    network, path = twinfer.read_model(model_file), tmp_path / "test_crash.py"
    with Checker() as checker:
        reducer = reduced(network, reference_faults.crashing_convolution, run=checker.run)
    assert reducer.case.largest == 1
    write_test(path, reducer.case, Job(network, "reference"), reducer.symptom)
    assert "checker.run(job)" in path.read_text()
    runpy.run_path(path)[TEST]()


@pytest.mark.full
def test_a_channel_tail_fault_in_mobilenet(twinfer_command, monkeypatch, main_device, tmp_path):
    bind = workload.OpenCLWorkload.bind

    def without_tail(self, descriptor, stream):
        launch, result = bind(self, descriptor, stream), descriptor.outputs[0]
        convs = [c for c in self.group.components if isinstance(c.op, ops.Conv)]
        channels = self.group.context.types[convs[-1].sources[1]].shape[0] if convs else 0
        whole = channels // 16 * 16

        def run():
            launch()
            elements = result.map()
            np.moveaxis(elements, -1 - elements.shape[::-1].index(channels), 0)[whole:] = 0
            result.unmap()

        return run if 0 < whole < channels else launch

    path = tmp_path / "test_tail.py"
    with monkeypatch.context() as patch:
        patch.setattr(workload.OpenCLWorkload, "bind", without_tail)
        arguments = "--device", main_device, "--output", path, "--in-process", "--seconds", 600
        assert twinfer_command("reduce", "zoo:mobilenet_v2", *arguments).status == 1
        script = runpy.run_path(path)
        with pytest.raises(AssertionError):
            script[TEST]()
    script[TEST]()
    case = Case(*script["build"]())
    assert len(case.network.nodes) <= 3
    assert case.largest <= 1000
    assert any(len(weights) == 17 for weights in case.network.constants.values())

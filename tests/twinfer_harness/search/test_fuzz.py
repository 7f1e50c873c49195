"""`twinfer fuzz`: its cases, and what it makes of a faulty backend."""

import re
import shlex
from functools import partial

import numpy as np
import pytest

from support import reference_faults
from twinfer import NetworkBuilder, ops
from twinfer_harness.cli import fuzz
from twinfer_harness.inputs.sketch import trivial_network
from twinfer_harness.isolation import InProcess, Job
from twinfer_harness.search.fuzz.campaign import campaign, run_case
from twinfer_harness.search.fuzz.generator import fuzz_case
from twinfer_harness.verdict import Verdict


def has_convolution(seed):
    return any(isinstance(node.op, ops.Conv) for node in fuzz_case(seed)[0].nodes)


@pytest.fixture
def fuzz_with(twinfer_command, monkeypatch):
    def run(fault, *arguments):
        monkeypatch.setattr(fuzz, "Job", partial(Job, context=fault))
        return twinfer_command("fuzz", "--backend", "reference", *arguments)

    return run


def test_a_seed_settles_a_case():
    def contents(seed):
        network, inputs = fuzz_case(seed)
        return network.nodes, [x.tobytes() for x in (inputs | dict(network.constants)).values()]

    assert contents(5) == contents(5) != contents(6)


def test_cases_are_hostile():
    networks, inputs = zip(*map(fuzz_case, range(120)))
    nodes = [(node, network) for network in networks for node in network.nodes]
    assert {type(node.op) for node, _ in nodes} == set(ops.PRIMITIVES)
    channels = {n.types[x.inputs[1]].shape[0] for x, n in nodes if isinstance(x.op, ops.Conv)}
    assert channels >= {1, 7, 9, 15, 17, 31, 33, 63, 65}
    arrays = [array for case in inputs for array in case.values()]
    assert {array.dtype.kind for array in arrays} == set("fiub")
    assert any(np.isnan(array).any() for array in arrays)


def test_shards_share_out_the_cases_and_refusals_are_shown(fuzz_with):
    arguments = "--seed", 10, "--cases", 12, "--shard", "2/3", "--jobs", 2
    outcome = fuzz_with(reference_faults.refused_convolution, *arguments)
    refused = set(filter(has_convolution, (11, 14, 17, 20)))
    assert re.match(rf"4 cases in .* 0 disagree, .* {len(refused)} refused", outcome.out)
    assert "Refused: UnsupportedError: there is no Conv" in outcome.out
    assert set(map(int, re.findall(r"fuzz:(\d+)", outcome.out))) == refused
    assert outcome.status == (0 if len(refused) < 4 else 4)


def test_failures_are_merged_and_their_command_reproduces_them(fuzz_with, twinfer_command):
    outcome = fuzz_with(reference_faults.dropped_channel_tail, "--cases", 12)
    assert outcome.status == 1
    assert "Failure 1 of 1: value in Conv" in outcome.out
    assert outcome.err.count(" fails: ") > 1
    again = shlex.split(re.search("again: +twinfer (.*)", outcome.out)[1])
    with reference_faults.dropped_channel_tail():
        assert twinfer_command(*again, "--in-process").status == 1
    assert twinfer_command(*again, "--in-process").status == 0


def test_a_crash_is_a_failure_and_the_campaign_goes_on():
    seeds = (
        next(filter(has_convolution, range(50))),
        next(s for s in range(50) if not has_convolution(s)),
    )
    template = Job(trivial_network(), "reference", context=reference_faults.crashing_convolution)
    crashed, after = campaign(template, seeds)
    assert (crashed.verdict, crashed.symptom.is_fatal, after.verdict) == (
        Verdict.DISAGREE,
        True,
        Verdict.AGREE,
    )


def test_a_kernel_that_does_not_compile_is_a_failure():
    fault = reference_faults.uncompilable_convolution
    seed = next(filter(has_convolution, range(50)))
    outcome = run_case(InProcess(), Job(trivial_network(), "reference", context=fault), seed)
    assert (outcome.verdict, outcome.symptom.kind) == (Verdict.DISAGREE, "DeviceError")


def test_an_overflow_of_half_is_not_the_backends_fault_and_hides_none(monkeypatch):
    builder = NetworkBuilder()
    x, weights = builder.input("x", (1, 1, 2)), builder.constant(np.ones((9, 1, 1), "float32"))
    for op, *others in (ops.Elementwise(ops.Function.EXP),), (ops.Conv(ops.Window((1,))), weights):
        builder.output(builder.add(ops.Softmax(2), builder.add(op, x, *others)))
    case = builder.build(), {"x": np.array([[[12, 1]]], "float32")}
    monkeypatch.setattr("twinfer_harness.search.fuzz.accepted.fuzz_case", lambda seed: case)
    template = Job(trivial_network(), "reference", precision="float16")
    sound = run_case(InProcess(), template, 0)
    assert (sound.verdict, sound.symptom.is_overflow) == (Verdict.INCONCLUSIVE, True)
    with reference_faults.dropped_channel_tail():
        faulty = run_case(InProcess(), template, 0)
    assert (faulty.verdict, faulty.symptom.operator) == (Verdict.DISAGREE, "Conv")


def test_an_exact_normalisation_whose_squares_exceed_float32_is_no_fault():
    builder = NetworkBuilder()
    builder.output(builder.add(ops.Normalize((0,), 0.01), builder.input("x", (2,))))
    job = Job(builder.build(), "reference", inputs={"x": np.array([1e30, 1], "float32")})
    assert job.run().verdict is Verdict.INCONCLUSIVE


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("fuzz", "--shard", "0/2"), "I from 1 to N"),
        (("fuzz", "--backend", "absent"), "no backend called 'absent'"),
        (("check", "fuzz:x"), "fuzz:SEED"),
        (("check", "fuzz:1", "--shape", "x=1"), "its own shapes and inputs"),
    ],
)
def test_bad_input(twinfer_command, arguments, complaint):
    outcome = twinfer_command(*arguments)
    assert outcome.status == 2
    assert complaint in outcome.err


@pytest.mark.full
def test_a_time_budget_ends_a_campaign(twinfer_command):
    outcome = twinfer_command("fuzz", "--backend", "reference", "--seconds", 1)
    assert (outcome.status, " 0 disagree" in outcome.out) == (0, True)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(20))
def test_opencl_survives(seed, device):
    outcome = run_case(InProcess(), Job(trivial_network(), device=device), seed)
    assert outcome.verdict in (Verdict.AGREE, Verdict.INCONCLUSIVE), outcome

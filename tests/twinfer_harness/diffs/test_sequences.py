"""`check` follows a decoder through a generation, and `fuzz` draws lengths."""

import numpy as np
import onnx
import onnx.parser
import pytest

from twinfer.api.lengths import caches
from twinfer.importers.lengths import capacities
from twinfer_harness.diffs.loaded.origins import Origin
from twinfer_harness.diffs.loaded.sequences import Script
from twinfer_harness.inputs.language.decoders import Sizes, cache, decoder, tokens
from twinfer_harness.inputs.sketch import trivial_network
from twinfer_harness.isolation import Job
from twinfer_harness.search.fuzz.accepted import fuzz_job
from twinfer_harness.selftest.faults import FAULTS
from twinfer_harness.selftest.trials import choose_trials, run_trials
from twinfer_harness.verdict import Verdict

pytestmark = pytest.mark.full


@pytest.fixture
def follow(monkeypatch):
    monkeypatch.setattr(capacities, "LEAST_CAPACITY", 8)
    monkeypatch.setattr(capacities, "LEAST_CACHE_CAPACITY", 16)

    def run(model, first, backend="reference", device=None):
        origin = Origin(model, script=Script(first))
        return Job(trivial_network(), backend, device, origin=origin).run()

    return run


def test_a_decoder_needs_no_options(twinfer_command, tmp_path, device):
    onnx.save(decoder("onnxruntime", four_bit=True), path := tmp_path / "decoder.onnx")
    outcome = twinfer_command("check", path, "--device", device)
    assert outcome.status == 0, outcome
    assert "7 calls across a capacity" in outcome.out


def test_rows_may_have_lengths_of_their_own(follow):
    first = tokens(6, 1, batch=2) | cache(6, batch=2)
    first["attention_mask"][1, 4:] = 0
    origin = Origin(decoder("onnxruntime"), script=Script(first, counts=[1, 1]))
    assert Job(trivial_network(), "reference", origin=origin).run().verdict is Verdict.AGREE


def test_cross_attention_is_followed(twinfer_command, tmp_path):
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        graph (float[1, T, 4] x, float[1, P, 4] past, float[1, N, 4] past_encoder)
            => (float[1, T, 4] y, float[1, S, 4] present) {
            present = Concat <axis = 1> (past, x)
            keys = Transpose <perm = [0, 2, 1]> (past_encoder)
            scores = MatMul(x, keys)
            weights = Softmax(scores)
            mixed = MatMul(weights, past_encoder)
            peak = ReduceMax <axes = [1]> (present)
            y = Add(mixed, peak)
        }
    """)
    onnx.save(proto, path := tmp_path / "decoder.onnx")
    outcome = twinfer_command("check", path, "--backend", "reference", "--no-second-opinion")
    assert outcome.status == 0, outcome
    assert "7 calls across a capacity" in outcome.out


def test_a_model_whose_positions_end_first_says_so(follow):
    result = follow(decoder("pytorch", sizes=Sizes(positions=12)), tokens(0, 3) | cache(0))
    assert (result.verdict, result.runs[-1]) == (Verdict.AGREE, "5 calls within one capacity")


def test_rows_that_a_growth_loses_are_found(follow, monkeypatch):
    move = caches._moved

    def losing(call, layout, bank, given):
        moved = move(call, layout, bank, given)
        if isinstance(given[0], caches.Resident):
            moved[-1].write(np.roll(moved[-1].read(), 1, 2))
        return moved

    monkeypatch.setattr(caches, "_moved", losing)
    result = follow(decoder("pytorch"), tokens(0, 3) | cache(0))
    assert result.verdict is Verdict.DISAGREE
    assert result.findings[0].message.startswith("in call 7 of a sequence")


def test_each_fault_of_lengths_is_caught_at_its_step(main_device):
    faults = [fault for fault in FAULTS.values() if fault.family == "lengths"]
    trials = choose_trials(faults, main_device, seed=0, places=2)
    chosen = {x.fault: x for x in trials if x.subject.device == main_device}
    outcomes = list(run_trials(list(chosen.values())))
    assert len({x.trial.fault for x in outcomes}) == 5
    assert all(outcome.has_effect and outcome.is_named for outcome in outcomes)


def test_a_wrong_scale_reaches_the_kernel_of_one_token(gpu_device):
    trials = choose_trials([FAULTS["wrong_block_scale"]], gpu_device, seed=0, places=1)
    (outcome,) = run_trials(trials)
    assert outcome.has_effect
    assert outcome.is_named


@pytest.mark.parametrize(("seed", "precision"), [(15, "float16"), (31, "float32"), (47, "float32")])
def test_fuzz_draws_lengths(seed, precision, main_device):
    """In the first, attention reads half keys of which a float32 output is a transpose."""
    job = fuzz_job(Job(trivial_network(), device=main_device, precision=precision), seed)
    assert job.network.inputs[-1].startswith("lengths")
    assert job.run().verdict is Verdict.AGREE

"""One compiled model for many lengths, and sequences that keep their cache."""

import itertools
import runpy
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import twinfer
from support.onnx_models import run_onnxruntime
from support.operands import assert_same_outputs
from twinfer.api.compiled import CompiledModel
from twinfer.importers.lengths import capacities
from twinfer_accel.execution.stream import OpenCLStream
from twinfer_harness.inputs.language.decoders import (
    SPELLINGS,
    Sizes,
    cache,
    carried,
    decoder,
    tokens,
)


@pytest.fixture(autouse=True)
def small_capacities(monkeypatch):
    monkeypatch.setattr(capacities, "LEAST_CAPACITY", 8)
    monkeypatch.setattr(capacities, "LEAST_CACHE_CAPACITY", 16)


@pytest.fixture
def compiled(monkeypatch):
    """Every model that has been compiled."""
    models, initialise = [], CompiledModel.__init__

    def noting(self, *given, **named):
        models.append(self)
        initialise(self, *given, **named)

    monkeypatch.setattr(CompiledModel, "__init__", noting)
    return models


def generate_beside_onnxruntime(proto, backend, counts, batch=1):
    model, held = twinfer.load(proto, backend), 0
    sequence, ours, theirs = model.sequence(), cache(0, batch), cache(0, batch)
    for count in counts:
        inputs = tokens(held, count, batch)
        outputs, expected = model.run(inputs | ours), run_onnxruntime(proto, inputs | theirs)
        assert_same_outputs(outputs, expected)
        np.testing.assert_equal(sequence.run(inputs), {"logits": outputs["logits"]})
        ours, theirs, held = carried(outputs), carried(expected), held + count
        np.testing.assert_equal(sequence.cache, ours)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_decoder_compiles_only_when_it_outgrows_a_capacity(spelling, compiled):
    generate_beside_onnxruntime(decoder(spelling), "reference", [5, *[1] * 13, 3, 4])
    # The prompt, single tokens with room for 16 and for 32, and several tokens after a cache.
    assert len(compiled) == 4


@pytest.mark.full
def test_a_decoder_on_a_device(device):
    backend = twinfer.backend("opencl", device)
    generate_beside_onnxruntime(decoder("pytorch"), backend, [14, 1, 1, 1, 1], batch=2)


def test_each_row_of_a_batch_may_have_its_own_length():
    proto, inputs = decoder("onnxruntime"), tokens(6, 1, batch=2) | cache(6, batch=2)
    inputs["attention_mask"][1, 4:] = 0
    outputs = twinfer.load(proto, "reference").run(inputs)
    assert_same_outputs(outputs, run_onnxruntime(proto, inputs))


@pytest.mark.full
def test_a_sequence_keeps_rows_of_different_lengths(backend):
    model, past = twinfer.load(decoder("onnxruntime"), backend), cache(6, batch=2)
    sequence = model.sequence()
    for held in range(6, 10):
        inputs = tokens(held, 1, batch=2)
        inputs["attention_mask"][1, -3:] = 0
        outputs = model.run(inputs | past)
        logits = sequence.run(inputs | (past if held == 6 else {}))
        past = carried(outputs)
        np.testing.assert_equal((logits, sequence.cache), ({"logits": outputs["logits"]}, past))


@pytest.mark.full
def test_a_cache_never_leaves_the_device(gpu_device, monkeypatch):
    sequence = twinfer.load(decoder("pytorch"), device=gpu_device).sequence()
    sequence.run(tokens(13, 1) | cache(13))
    moved = []

    def note(owner, method):
        original = getattr(owner, method)

        def noting(self, *given):
            moved.append(given[1].shape if given[1:] else "a map")
            return original(self, *given)

        monkeypatch.setattr(owner, method, noting)

    note(OpenCLStream, "upload")
    note(OpenCLStream, "download")
    note(twinfer.Tensor, "map")
    for held in range(14, 19):  # The capacity is 16.
        sequence.run(tokens(held, 1))
    assert (1, 1, 50) in moved
    assert all(shape != "a map" and len(shape) < 4 for shape in moved)


@pytest.mark.full
def test_sequences_run_at_once_on_one_model(main_device):
    model = twinfer.load(decoder("pytorch"), device=main_device)

    def generate(first):
        sequence = model.sequence()
        sequence.run(tokens(first, 1) | cache(first))
        return [sequence.run(tokens(held, 1)) for held in range(first + 1, 15)]

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(generate, range(2, 10)))
    np.testing.assert_equal(together, list(map(generate, range(2, 10))))


@pytest.mark.full
def test_a_past_input_without_an_output_is_kept(backend):
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        graph (float[1, T] x, float[1, P] past, float[1, N] past_other)
            => (float[1, 1] y, float[1, S] present) {
            present = Concat <axis = 1> (past, x)
            own = ReduceMax <axes = [1]> (present)
            other = ReduceMax <axes = [1]> (past_other)
            y = Add(own, other)
        }
    """)
    sequence = twinfer.load(proto, backend).sequence()
    first = {"past": [[4, 1]], "past_other": [[10, 30, 20]]}
    calls = [
        {"x": [[2]]} | first,
        {"x": [[6]]},
        {"x": [[5]], "past_other": [[1] * 7]},
        {"x": [[8]]},
    ]
    assert [sequence.run(inputs)["y"].item() for inputs in calls] == [34, 36, 7, 9]
    assert sequence.cache["past"].tolist() == [[4, 1, 2, 6, 5, 8]]


def test_a_cache_that_a_run_returned_is_never_changed():
    model = twinfer.load(decoder("pytorch"), "reference")
    past = carried(model.run(tokens(4, 1) | cache(4)))
    first = model.run(tokens(5, 1) | past)
    kept = {name: x.copy() for name, x in (first | past).items()}
    other = tokens(5, 1) | {"input_ids": [[0]]}
    model.run(other | past)
    model.sequence().run(other | past)
    np.testing.assert_equal(first | past, kept)


def test_the_shapes_last_used_are_the_calls_own():
    model, inputs = twinfer.load(decoder("pytorch"), "reference"), tokens(4, 3) | cache(4)
    outputs = model.run(inputs)
    for described in model, model.compiled:
        assert {name: x.shape for name, x in described.outputs.items()} == {
            name: x.shape for name, x in outputs.items()
        }
        assert described.inputs["attention_mask"].shape == (1, 7)
    assert_same_outputs(model.compiled.run(inputs), outputs)


def test_shapes_that_the_model_does_not_take_are_refused_after_others():
    model = twinfer.load(decoder("pytorch"), "reference")
    model.run(tokens(4, 3) | cache(4))
    with pytest.raises(twinfer.ModelError, match="do not broadcast"):
        model.run(tokens(4, 3) | cache(5))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.full
def test_an_error_keeps_the_cache(spelling):
    model = twinfer.load(decoder(spelling, sizes=Sizes(positions=7)), "reference")
    disturbed, calm = model.sequence(), model.sequence()
    for sequence in disturbed, calm:
        sequence.run(tokens(0, 4))
        sequence.run(tokens(4, 1))
    with pytest.raises(twinfer.TwinferError, match="7 elements"):
        disturbed.run(tokens(5, 3))
    np.testing.assert_equal(disturbed.run(tokens(5, 1)), calm.run(tokens(5, 1)))


@pytest.mark.full
def test_a_sequence_does_not_copy_its_cache(require_device):
    sizes = Sizes(heads=2, channels=128)
    model = twinfer.load(decoder("onnxruntime", sizes=sizes), device=require_device("cpu"))
    sequence = model.sequence()
    sequence.run(tokens(1000, 1, sizes=sizes) | cache(1000, sizes=sizes))
    for held in range(1001, 1004):
        sequence.run(tokens(held, 1, sizes=sizes))
    tracemalloc.start()
    sequence.run(tokens(1004, 1, sizes=sizes))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < cache(1000, sizes=sizes)["past_key_values.0.key"].nbytes / 10


def test_what_a_sequence_cannot_carry_is_named():
    model = twinfer.load(decoder("pytorch"), "reference")
    with pytest.raises(twinfer.ArgumentError, match="carry names 'x'"):
        model.sequence({"x": "logits"})
    with pytest.raises(twinfer.ArgumentError, match="carry names 'y', which is not an output"):
        model.sequence({"past_key_values.0.key": "y"}).run(tokens(0, 2) | cache(0))


@pytest.mark.full
def test_the_example_generates_what_the_whole_text_predicts():
    generate = runpy.run_path(Path(__file__).parents[3] / "examples/generate.py")["generate"]
    proto, prompt = decoder("onnxruntime", four_bit=True), [3, 1, 4]
    answer = list(itertools.islice(generate(twinfer.load(proto, "reference"), prompt), 5))
    inputs = tokens(0, 8) | {"input_ids": np.array([prompt + answer])} | cache(0)
    assert run_onnxruntime(proto, inputs)["logits"][0, 2:-1].argmax(1).tolist() == answer

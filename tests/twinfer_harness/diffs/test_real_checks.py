"""`check` agrees on real models, and their plans are tight."""

import pytest

import twinfer
from support.checking import assert_agrees
from support.models import FLOAT_MODELS, QUANTIZED_MODELS, model_source
from support.more_models import LIGHT_MODELS, MINILM_FILES, MINILM_SHAPES, light_model, minilm

pytestmark = pytest.mark.full

SMALL = {"ch_PP-OCRv4_det_infer.onnx": {"x": (1, 3, 96, 128)}}


def assert_agrees_in_a_tight_plan(network, device):
    plan = assert_agrees(network, device).plan
    assert plan.arena_size <= 1.02 * plan.lower_bound


@pytest.mark.parametrize("name", [*FLOAT_MODELS, *QUANTIZED_MODELS])
def test_model(name, main_device):
    network = twinfer.read_model(model_source(name), FLOAT_MODELS.get(name))
    assert_agrees_in_a_tight_plan(network, main_device)


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_model_at_half_precision(name, main_device):
    network = twinfer.read_model(model_source(name), SMALL.get(name, FLOAT_MODELS[name]))
    result = assert_agrees(network, main_device, options=twinfer.Options(precision="float16"))
    assert any(judgement.arithmetic for _, judgement in result.judgements)


@pytest.mark.parametrize(
    "name", ["zoo:mobilenet_v2", "yunet_n_320_320.onnx", "kws_ref_model.tflite"]
)
def test_model_on_the_gpu_schedules(name, require_device):
    assert_agrees(twinfer.read_model(model_source(name)), require_device("emulated"))


@pytest.mark.parametrize("name", MINILM_FILES)
def test_minilm(name, main_device):
    assert_agrees_in_a_tight_plan(twinfer.read_model(minilm(name), MINILM_SHAPES), main_device)


@pytest.mark.parametrize("name", LIGHT_MODELS)
def test_light_model(name, main_device):
    assert_agrees(twinfer.read_model(light_model(name)), main_device)

"""The models and inputs on which `compare` is measured."""

import gpu_transformers
import numpy as np
from huggingface_hub import hf_hub_download
from scipy import ndimage

import twinfer
from support.models import FLOAT_MODELS, QUANTIZED_MODELS, model_source
from support.more_models import MINILM_FILES, MINILM_SHAPES, minilm, minilm_inputs
from twinfer_harness.inputs.language import decoders

SEEDS = range(5)
VIT, VIT_LAYERS = "vit_b_16", 4
DECODER, SMOL = "decoder", "HuggingFaceTB/SmolLM2-135M-Instruct"
_DECODERS = {
    DECODER: decoders.Sizes(vocabulary=2000, layers=4, heads=8, channels=32, hidden=768),
    SMOL: decoders.Sizes(layers=30, groups=3, channels=64),
}
_PROMPT = 24

MODELS = [*FLOAT_MODELS, VIT, DECODER, *QUANTIZED_MODELS, *MINILM_FILES]
"""`SMOL` takes as long as all these, so it must be asked for."""


def read(name):
    """The model's source, and its network."""
    shapes = FLOAT_MODELS.get(name)
    if name == VIT:
        source = gpu_transformers.as_onnx(VIT, 1, VIT_LAYERS)
    elif name in _DECODERS:
        sizes = _DECODERS[name]
        shapes = {key: x.shape for key, x in decoders.cache(0, sizes=sizes).items()}
        shapes |= dict.fromkeys(("input_ids", "attention_mask"), (1, _PROMPT))
        if name == SMOL:
            source = hf_hub_download(SMOL, "onnx/model.onnx")
            shapes["position_ids"] = (1, _PROMPT)
        else:
            source = decoders.decoder("pytorch", sizes=sizes)
    elif name in MINILM_FILES:
        source, shapes = str(minilm(name)), MINILM_SHAPES
    else:
        source = model_source(name)
        shapes = {"x": (1, 3, 160, 160)} if name == "ch_PP-OCRv4_det_infer.onnx" else shapes
    return source, twinfer.read_model(source, shapes)


def inputs_for(network, seed):
    if "token_type_ids" in network.inputs:
        return minilm_inputs(seed)
    if "input_ids" in network.inputs:
        return _prompt(network, seed)
    (name,) = network.inputs
    tensor = network.types[name]
    x = numbers(tensor.shape, seed)
    if tensor.dtype.kind != "f":
        x = np.rint((x + 1) * 127.5) + np.iinfo(tensor.dtype).min
    return {name: x.astype(tensor.dtype)}


def numbers(shape, seed):
    """Of five seeds one is flat, two are smooth with edges, like a photograph, and two noise."""
    if not seed % 5:
        return np.full(shape, 0.3 - seed % 25 / 23)
    x = np.random.default_rng(seed).uniform(-1, 1, shape)
    if not seed % 5 % 2:
        return x
    smooth = ndimage.gaussian_filter(x, np.array(shape) / 16)
    return np.clip(smooth / smooth.std() / 4 + np.sign(smooth) / 4 + x / 50, -1, 1)


def _prompt(network, seed):
    """Random tokens after an empty cache. Every fifth seed repeats one token."""
    types = network.types
    inputs = {name: np.ones(types[name].shape, types[name].dtype) for name in network.inputs}
    random = np.random.default_rng(seed)
    inputs["input_ids"] += random.integers(1999, size=_PROMPT if seed % 5 else 1)
    if "position_ids" in inputs:
        inputs["position_ids"] = np.arange(_PROMPT)[None]
    return inputs

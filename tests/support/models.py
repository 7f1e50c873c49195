"""The real models, which are not part of the repository."""

import os
from pathlib import Path

import pytest

FLOAT_MODELS = {
    "pretrainedResnet.tflite": None,
    "hand_recrop.tflite": None,
    "face_detection_short_range.tflite": None,
    "palm_detection_lite.tflite": None,
    "ch_ppocr_mobile_v2.0_cls_infer.onnx": {"x": (1, 3, 48, 192)},
    "version-RFB-320.onnx": None,
    "yunet_n_320_320.onnx": None,
    "ch_PP-OCRv4_det_infer.onnx": {"x": (1, 3, 640, 640)},
    "zoo:mobilenet_v2": None,
    "zoo:resnet50": None,
}
"""Each model, with the shapes of its open inputs."""

QUANTIZED_MODELS = [
    "pretrainedResnet_quant.tflite",
    "kws_ref_model.tflite",
    "vww_96_int8.tflite",
    "ad01_int8.tflite",
    "mobilenet_v2_1.0_224_quant.tflite",
    "deeplabv3_mnv2_dm05_pascal_quant.tflite",
]


def data_file(variable, name):
    """The file `name` in the folder that an environment variable names; else the test skips."""
    folder = os.environ.get(variable)
    if not folder:
        pytest.skip(f"set {variable} to a folder that holds {name}")
    path = Path(folder, name)
    assert path.is_file(), f"{variable} is set, but {path} is missing"
    return path


def model_source(name):
    return name if name.startswith("zoo:") else str(data_file("TWINFER_MODELS", name))

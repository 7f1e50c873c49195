"""The real models, which are not part of the repository."""

import os
from pathlib import Path

import numpy as np
import onnx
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


def detector_with_suppression(most, least_score=None):
    """RFB-320, with the output `kept`: at most so many boxes of each of its two classes."""
    model = onnx.load(model_source("version-RFB-320.onnx"))
    model = onnx.version_converter.convert_version(model, 11)
    limits = {"most": np.array([most]), "overlap": np.float32([0.3])}
    if least_score is not None:
        limits["least"] = np.float32([least_score])
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, name) for name, x in limits.items()
    )
    model.graph.node.extend(
        [
            onnx.helper.make_node("Transpose", ["scores"], ["by_class"], perm=[0, 2, 1]),
            onnx.helper.make_node("NonMaxSuppression", ["boxes", "by_class", *limits], ["kept"]),
        ]
    )
    model.graph.output.add(name="kept")
    model.ir_version = 4
    del model.graph.input[1:]  # The file lists its weights there too.
    return model

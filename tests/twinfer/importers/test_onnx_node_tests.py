"""The official node tests: each case passes or is cleanly refused."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from support.operands import assert_same_outputs, outputs_of
from twinfer.errors import UnsupportedError
from twinfer.importers import read_model

FEWEST_PASSES = 810

DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}
"""This case counts the overhang of ceil mode as padding. ONNX Runtime does not, nor do we."""


def as_array(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def import_specialised(model, inputs):
    """Import with as many leading inputs left to run time as the operators allow."""
    for kept in range(len(inputs), -1, -1):
        frozen = onnx.ModelProto()
        frozen.CopyFrom(model)
        constants = list(inputs.items())[kept:]
        frozen.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants)
        live = dict(list(inputs.items())[:kept])
        try:
            return read_model(frozen, {name: x.shape for name, x in live.items()}), live
        except UnsupportedError as error:
            if "computed at run time" not in str(error):
                break
    return None, None


@pytest.mark.full
def test_node_tests_pass_or_are_refused():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    passed, wrong = 0, {}
    for case in cases:
        graph, (given, expected) = case.model.graph, case.data_sets[0]
        if not all(entry.type.HasField("tensor_type") for entry in (*graph.input, *graph.output)):
            continue
        inputs = {entry.name: as_array(x) for entry, x in zip(graph.input, given)}
        try:
            network, live = import_specialised(case.model, inputs)
            if network is not None:
                wanted = {entry.name: as_array(y) for entry, y in zip(graph.output, expected)}
                assert_same_outputs(outputs_of(network, live), wanted, case.rtol, case.atol)
                passed += 1
        except Exception as error:
            wrong[case.name] = " ".join(str(error).split())[:300]
    assert wrong.keys() <= DISPUTED, wrong
    assert passed >= FEWEST_PASSES

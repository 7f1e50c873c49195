"""Every type that an operator's schema allows, on matrices, scalars and empty tensors.

ONNX Runtime lacks kernels for many of these, so the judge is onnx's own evaluator.
"""

import warnings

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import twinfer
from support.onnx_models import single_node
from support.operands import Input, assert_same_outputs

OPSET = 23
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = {"float": "float32", "double": "float64"} | {n: n for n in ("bool", "float16", *INTEGERS)}
X = object()
"""Stands for a run-time operand of the type and shape under test."""

UNARY = """
    Abs Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log Mish Neg Not
    Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Sqrt Tanh
"""
BINARY = """
    Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Or PRelu Sub Sum Xor
"""
REDUCTIONS = "L1 L2 Max Min Prod Sum"

ON_ANY_SHAPE = [
    *((kind, [X], {}) for kind in UNARY.split()),
    *((kind, [X, X], {}) for kind in BINARY.split()),
    *((f"Reduce{name}", [X], {}) for name in REDUCTIONS.split()),
    ("Mod", [X, X], {"fmod": 1}),
    ("Cast", [X], {"to": onnx.TensorProto.INT16}),
    ("Unsqueeze", [X, [0]], {}),
    ("Expand", [X, [2, 1, 1]], {}),
]
ON_MATRICES = [
    ("ArgMax", [X], {"axis": 1, "select_last_index": 1}),
    ("Concat", [X, X], {"axis": 1}),
    ("CumSum", [X, np.int64(1)], {"exclusive": 1, "reverse": 1}),
    ("Einsum", [X, X], {"equation": "ij,kj->ik"}),
    ("Gather", [X, [2, -3]], {"axis": 1}),
    ("Gemm", [X, X], {"transA": 1, "alpha": 0.5}),
    ("LogSoftmax", [X], {}),
    ("Pad", [X, [0, 1, 1, 2]], {}),
    ("ReduceMax", [X, [0]], {}),
    ("ReduceMean", [X, [1]], {}),
    ("Softmax", [X], {}),
    ("Softsign", [X], {}),
    ("Tile", [X, [2, 2]], {}),
    ("Transpose", [X], {}),
    ("Trilu", [X], {}),
]
CASES = [
    pytest.param(*case, shapes, id=case[0])
    for cases, shapes in [(ON_ANY_SHAPE, [(2, 3), (), (0, 3)]), (ON_MATRICES, [(2, 3), (0, 3)])]
    for case in cases
]


def allowed_dtypes(kind):
    spellings = onnx.defs.get_schema(kind, OPSET).inputs[0].types
    return [dtype for name, dtype in DTYPES.items() if f"tensor({name})" in spellings]


def operand(position, shape, dtype):
    """Small and not zero. Only the first operand has negative elements."""
    values = np.resize(np.roll([3, 1, 5, 2, 1, 4], position), shape)
    kind = np.dtype(dtype).kind
    if kind in "fi" and position == 0:
        values = values * np.resize([1, -1, 1, -1, 1, 1], shape)
    return Input(np.asarray({"b": values % 2, "f": values / 2}.get(kind, values), dtype))


def sweep(backend, kind, template, attributes, shapes):
    for dtype in allowed_dtypes(kind):
        for shape in shapes:
            operands = [operand(i, shape, dtype) if x is X else x for i, x in enumerate(template)]
            model, inputs = single_node(kind, *operands, opset=OPSET, **attributes)
            actual = twinfer.load(model, backend).run(inputs)
            with warnings.catch_warnings(action="ignore"):
                (expected,) = map(np.asarray, ReferenceEvaluator(model).run(None, inputs))
            tolerance = 4e-3 if dtype == "float16" else 1e-6
            assert_same_outputs(actual, {"y0": expected}, tolerance, tolerance)


@pytest.mark.parametrize(("kind", "template", "attributes", "shapes"), CASES)
def test_every_type_on_the_reference(kind, template, attributes, shapes):
    sweep("reference", kind, template, attributes, shapes)


@pytest.mark.full
@pytest.mark.parametrize(("kind", "template", "attributes", "shapes"), CASES)
def test_every_type_on_opencl(require_device, kind, template, attributes, shapes):
    backend = twinfer.backend("opencl", device=require_device("cpu"))
    sweep(backend, kind, template, attributes, shapes[:1])

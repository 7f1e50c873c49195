"""Runs the node tests that ship with onnx: `python -m twinfer_harness.conformance`.

A case is selected if every node of its graph is one of `OPERATORS`, and every input and output is
a tensor of booleans or real numbers. It goes through `twinfer.onnx_backend` unchanged, and is
judged by onnx's comparison at its own tolerances.
"""

import enum
import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import onnx
import typer
from onnx import numpy_helper
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops import op_softmax

import twinfer
from twinfer import onnx_backend
from twinfer_harness.diffs.coverage import coverage, under_test
from twinfer_harness.isolation import Checker, in_parallel
from twinfer_harness.results.coverage import Coverage

FEWEST_PASSES = 2096

_OPERATORS = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization
    BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Celu Clip Col2Im Compress
    Concat Constant ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh CumProd CumSum
    DeformConv DepthToSpace DequantizeLinear DFT Div Dropout DynamicQuantizeLinear Einsum Elu Equal
    Erf Exp Expand Expm1 EyeLike Flatten Floor Gather GatherElements GatherND Gelu Gemm
    GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample
    GroupNormalization GRU Hardmax HardSigmoid HardSwish Identity If InstanceNormalization IsInf
    IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log Log1p LogSoftmax Loop LpNormalization
    LpPool LRN LSTM MatMul MatMulInteger Max MaxPool MaxUnpool Mean MelWeightMatrix Min Mish Mod Mul
    Neg NonMaxSuppression NonZero Not OneHot Or Pad Pow PRelu QLinearConv QLinearMatMul
    QuantizeLinear Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence
    RMSNormalization RNN RoiAlign Round Scan Scatter ScatterElements ScatterND Selu Shape Sigmoid
    Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze STFT Sub Sum
    Swish Tan Tanh TensorScatter Tile TopK Transpose Trilu Unique Unsqueeze Upsample Where Xor
"""
_THROUGH_BODIES = """
    AffineGrid Attention BlackmanWindow CausalConvWithState CenterCropPad GeGLU GroupedMatMul
    HammingWindow HannWindow LinearAttention LogCumSumExp MeanVarianceNormalization
    NegativeLogLikelihoodLoss Pack RotaryEmbedding Shrink SoftmaxCrossEntropyLoss SwiGLU
    ThresholdedRelu Unpack
"""
THROUGH_BODIES = frozenset(_THROUGH_BODIES.split())
"""These have no lowering, and load through the function bodies that define them."""
OPERATORS = frozenset(_OPERATORS.split()) | THROUGH_BODIES
"""Stated apart from the importer's table, so that losing an operator lowers the count."""

INEXACT_CASES = {
    "test_attention_4d_causal_fp16_expanded": "it expects a float16 Softmax that also rounds "
    "its powers and their sum to float16",
    **dict.fromkeys(
        ("test_dft_inverse", "test_dft_inverse_opset19"),
        "it expects the rounding errors of a float32 FFT where the result is 0",
    ),
}
"""Why each of these cases fails a result that is rounded once. They are held to that result."""

_OTHER_TYPES = frozenset(
    map(onnx.TensorProto.DataType.Value, ("UNDEFINED", "STRING", "COMPLEX64", "COMPLEX128"))
)
_LONGEST_CAUSE = 200


class Outcome(enum.Enum):
    PASSED = "passed"
    EXACT = "exact"
    """One of `INEXACT_CASES`, answered with the exact result."""
    REFUSED = "refused"
    """With an `UnsupportedError`."""
    WRONG = "wrong"
    """A wrong answer, or any other exception."""


@dataclass(frozen=True)
class Result:
    case: str
    outcome: Outcome
    cause: str = ""
    coverage: Coverage = field(default_factory=Coverage)


@functools.cache
def node_tests() -> dict[str, TestCase]:
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def is_selected(case: TestCase) -> bool:
    assert case.model is not None
    graph = case.model.graph
    return all(not node.domain and node.op_type in OPERATORS for node in graph.node) and all(
        entry.type.tensor_type.elem_type not in _OTHER_TYPES
        for entry in (*graph.input, *graph.output)
    )


def run_case(case: TestCase, backends: Sequence[str], device: str | None = None) -> Result:
    """Run `case`. If all its steps fall to the later `backends`, it counts as refused."""
    assert case.model is not None
    assert case.data_sets
    try:
        opened = [twinfer.backend(name, device) for name in backends]
        prepared, tested = onnx_backend.prepare(case.model, backend=opened), under_test(opened)
        for inputs, expected in case.data_sets:
            if case.name in INEXACT_CASES:
                expected = _exact_results(case.model, _arrays(inputs))
            covered = coverage(prepared.specialised(_arrays(inputs)).plan, tested)
            if covered.is_none:
                return Result(case.name, Outcome.REFUSED, covered.describe(tested.name))
            actual = prepared.run(_arrays(inputs))
            Runner.assert_similar_outputs(_arrays(expected), actual, case.rtol, case.atol)
    except twinfer.UnsupportedError as error:
        return Result(case.name, Outcome.REFUSED, _one_line(str(error).split("\n", 1)[-1]))
    except Exception as error:
        return Result(case.name, Outcome.WRONG, _one_line(f"{type(error).__name__}: {error}"))
    if case.name in INEXACT_CASES:
        return Result(case.name, Outcome.EXACT, INEXACT_CASES[case.name], covered)
    return Result(case.name, Outcome.PASSED, coverage=covered)


def run_cases(
    cases: Sequence[TestCase], backend: str, device: str | None = None, jobs: int = 1
) -> list[Result]:
    if jobs == 1:
        return [run_case(case, [backend], device) for case in cases]

    def run_in_child(checker: Checker, index: int) -> tuple[int, Result]:
        return index, checker.child.call(run_case, cases[index], [backend], device)

    return [result for _, result in sorted(in_parallel(run_in_child, range(len(cases)), jobs))]


def summary(backend: str, results: Sequence[Result]) -> str:
    shown = (x for x in Outcome if x is not Outcome.EXACT or _count(results, x))
    counts = ", ".join(f"{_count(results, outcome)} {outcome.value}" for outcome in shown)
    others = (result for result in results if result.outcome is not Outcome.PASSED)
    lines = (f"  {result.outcome.value} {result.case}: {result.cause}" for result in others)
    return "\n".join([f"{backend}: {counts} of {len(results)}", *lines])


def conforms(results: Sequence[Result]) -> bool:
    return _count(results, Outcome.PASSED) >= FEWEST_PASSES and not _count(results, Outcome.WRONG)


def main(
    backend: Annotated[
        list[str] | None, typer.Option(help="May be repeated.", show_default="both twins")
    ] = None,
    device: Annotated[str | None, typer.Option(help="A kind, an index or part of a name.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Processes to run the cases in.")] = 1,
) -> None:
    """Run onnx's node tests. Exits with 1 on a wrong answer, a crash or too few passes."""
    backends = backend or ["reference", "opencl"]
    try:
        for name in backends:
            twinfer.backend(name, device)
    except twinfer.TwinferError as error:
        typer.echo(error, err=True)
        raise typer.Exit(3 if isinstance(error, twinfer.DeviceError) else 2) from None
    cases = list(filter(is_selected, node_tests().values()))
    typer.echo(
        f"onnx {onnx.__version__}: {len(cases)} cases; {FEWEST_PASSES} must pass and none be wrong"
    )
    verdicts = []
    for name in backends:
        results = run_cases(cases, name, device, jobs)
        typer.echo(summary(name, results))
        verdicts.append(conforms(results))
    raise typer.Exit(0 if all(verdicts) else 1)


def _exact_results(model: onnx.ModelProto, inputs: Sequence[Any]) -> list[Any]:
    """The results of onnx's own evaluator, with each Softmax and DFT rounded once."""

    class Softmax(op_softmax.Softmax):
        def _run(self, x: Any, axis: int | None = None) -> tuple[Any]:
            (y,) = super()._run(x.astype("float64"), axis)  # type: ignore[no-untyped-call]
            return (y.astype(x.dtype),)

    if model.graph.node[0].op_type == "DFT":
        wide = [inputs[0].astype("float64"), *inputs[1:]]
        return [y.astype(inputs[0].dtype) for y in _evaluated(ReferenceEvaluator(model), wide)]
    return _evaluated(ReferenceEvaluator(model, new_ops=[Softmax]), inputs)


def _evaluated(evaluator: ReferenceEvaluator, inputs: Sequence[Any]) -> list[Any]:
    return list(evaluator.run(None, dict(zip(evaluator.input_names, inputs))))


def _arrays(values: Sequence[Any]) -> list[Any]:
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def _count(results: Sequence[Result], outcome: Outcome) -> int:
    return sum(result.outcome is outcome for result in results)


def _one_line(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_CAUSE]

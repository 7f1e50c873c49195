"""`python -m twinfer_harness.operator_table` prints the tables of docs/operators.md."""

from collections.abc import Iterator

from twinfer.graph import ops
from twinfer.importers.from_onnx import control_flow, microsoft, random_numbers, transformers
from twinfer.importers.from_onnx import reader as onnx_reader
from twinfer.importers.from_tflite import control_flow as tflite_control_flow
from twinfer.importers.from_tflite import hybrid, quantized, recurrent, variables
from twinfer.importers.from_tflite import reader as tflite_reader
from twinfer.importers.from_tflite.quantized import int16, movement
from twinfer_harness.conformance.node_tests import THROUGH_BODIES


def _rows() -> Iterator[tuple[str, set[str]]]:
    floats, integers = (
        {kind.split()[-1] for kind in tflite_reader.LOWERINGS},
        set(quantized.LOWERINGS),
    )
    yield "ONNX", {*onnx_reader.LOWERINGS, *control_flow.LOWERINGS, *random_numbers.LOWERINGS}
    yield "ONNX, through their function bodies", set(THROUGH_BODIES)
    yield f"ONNX, `{microsoft.DOMAIN}`", {kind.split(".")[-1] for kind in microsoft.LOWERINGS}
    yield "ONNX Runtime's transformers", {kind.split(".")[-1] for kind in transformers.LOWERINGS}
    yield "TFLite, float and quantised", floats & integers
    yield "TFLite, float only", floats - integers
    yield "TFLite, quantised only", integers - floats
    yield "TFLite, int16, beside those that only move", {*int16.LOWERINGS} - {*movement.LOWERINGS}
    yield "TFLite, floats with int8 weights", {*hybrid.LOWERINGS, recurrent.LSTM}
    yield "TFLite, control flow and variables", {*tflite_control_flow.LOWERINGS, *variables.KINDS}
    yield "Primitives", {primitive.__name__ for primitive in ops.PRIMITIVES}
    yield "`Elementwise` functions", {function.label for function in ops.Function}


def operator_table() -> str:
    rows = (f"| {title} | {len(x)} | {', '.join(sorted(x))} |" for title, x in _rows() if x)
    return "\n".join(["| Set | Count | Operators |", "|---|---|---|", *rows])


if __name__ == "__main__":
    print(operator_table())

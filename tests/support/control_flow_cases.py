"""Models whose graphs depend on what their inputs hold, with several calls for each."""

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema

from support.operands import floats, noise
from support.tflite_models import TfliteWriter, options

_HEAD = '<ir_version: 10, opset_import: ["": 18]>'
_TEXTS = {
    "a branch on an input": """g (float[2, 3] x, int64 rate) => (y) <int64 wide = {16000}> {
        is_wide = Equal(rate, wide)
        y = If(is_wide) <
            then_branch = a () => (t) { t = Tanh(x) },
            else_branch = b () => (r) { r = ReduceMax(x) }
        >
    }""",
    "a loop on data": """g (float[3] x) => (last, all) <float limit = {20}, bool yes = {1}> {
        last, all = Loop("", yes, x) <body = b (int64 i, bool c, float[3] v) => (on, next, seen) {
            next = Add(v, x)
            peak = ReduceMax<keepdims = 0>(next)
            on = Less(peak, limit)
            count = Cast<to = 1>(i)
            seen = Mul(v, count)
        }>
    }""",
    "a count of trips": """g (float[2] x, int64 n) => (last, all) {
        last, all = Loop(n, "", x) <body = b (int64 i, bool c, v) => (c, next, float[2] seen) {
            next = Mul(v, x)
            seen = Neg(v)
        }>
    }""",
    "a scan": """g (float[2] start, float[2, N] x) => (last, all) {
        last, all = Scan(start, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2] sum, float[2] column) => (float[2] next, float[2] seen)
            <float[2] gain = {0.5, 2}> { seen = Mul(sum, gain)  next = Add(seen, column) }
        >
    }""",
    "a mask": """g (float[N] x) => (y) <float zero = {0}> {
        mask = Greater(x, zero)
        places = NonZero(mask)
        chosen = Gather(x, places)
        y = Sqrt(chosen)
    }""",
    "a range": """g (float[3] x) => (y) <float zero = {0}, float one = {1}> {
        total = ReduceSum<keepdims = 0>(x)
        end = Ceil(total)
        steps = Range(zero, end, one)
        y = Mul(steps, total)
    }""",
    "a guarded index": """g (float[3] x) => (y) <float[3] table = {7, 8, 9}, float end = {3}> {
        total = ReduceSum<keepdims = 0>(x)
        index = Cast<to = 7>(total)
        fits = Less(total, end)
        y = If(fits) <
            then_branch = a () => (t) { t = Gather(table, index) },
            else_branch = b () => (r) { r = Neg(total) }
        >
    }""",
}
_TRIPLES = [{"x": floats(*x)} for x in ((0.5, 1, 1), (2, 6.5, 1), (0.5, 1, 0.75), (0.5, 1, 1))]
ONNX_CALLS = {
    "a branch on an input": [{"x": noise(2, 3), "rate": np.array(n)} for n in (16000, 8000, 16000)],
    "a loop on data": _TRIPLES,
    "a count of trips": [{"x": noise(2), "n": np.array(n)} for n in (3, 0, 1)],
    "a scan": [{"start": noise(2), "x": noise(2, n)} for n in (3, 1)],
    "a mask": [{"x": x} for x in (noise(37), -noise(37), abs(noise(37)), -abs(noise(5)))],
    "a range": _TRIPLES,
    "a guarded index": _TRIPLES,
}


def onnx_model(name):
    return onnx.parser.parse_model(_HEAD + _TEXTS[name])


def _subgraph(writer, kind, operand, dtype="float32", shape=(1,)):
    """Adds one that takes a number, and gives `kind` of it and a constant."""
    writer.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[2], operators=[])
    operands = [writer.input("v", [1]), writer.constant("c", floats(operand))]
    writer.operator(kind, operands, [writer.tensor("next", shape, dtype)])
    writer.model.subgraphs.append(writer.graph)
    return len(writer.model.subgraphs) - 1


def tflite_model(limit=50, body="MUL"):
    """Doubles `x` while it is below `limit`, then subtracts 1 if it is below 60, or else adds 1."""
    writer = TfliteWriter()
    main = writer.graph
    goes_on, step = _subgraph(writer, "LESS", limit, "bool"), _subgraph(writer, body, 2)
    then, otherwise = _subgraph(writer, "SUB", 1), _subgraph(writer, "ADD", 1)
    writer.graph = main
    x, edge = writer.input("x", [1]), writer.constant("edge", floats(60))
    grown, small, y = (
        writer.tensor("grown", [1]),
        writer.tensor("small", [1], "bool"),
        writer.tensor("y", [1]),
    )
    loop = options("While", condSubgraphIndex=goes_on, bodySubgraphIndex=step)
    writer.operator("WHILE", [x], [grown], loop)
    writer.operator("LESS", [grown, edge], [small])
    branches = options("If", thenSubgraphIndex=then, elseSubgraphIndex=otherwise)
    writer.operator("IF", [small, grown], [y], branches)
    return writer.finish(y)


def tflite_accumulator(initialised=True):
    """y = total + x. The variable `total` starts as 10, 20, and becomes y if `keeps`."""
    writer = TfliteWriter()
    main = writer.graph

    def begin():
        writer.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        writer.model.subgraphs.append(writer.graph)
        return len(writer.model.subgraphs) - 1

    def resource():
        writer.graph.tensors[index := writer.tensor("total")].type = schema.TensorType.RESOURCE
        return index

    def handle():
        named = options("VarHandle", container="", sharedName="total")
        writer.operator("VAR_HANDLE", [], [index := resource()], named)
        return index

    start = begin()
    writer.operator("ASSIGN_VARIABLE", [handle(), writer.constant("first", floats(10, 20))], [])
    branches = []
    for assigns in True, False:
        branches.append(begin())
        value = writer.input("value", [2])
        if assigns:
            writer.operator("ASSIGN_VARIABLE", [handle(), value], [])
        writer.operator("NEG", [value], [negated := writer.tensor("negated", [2])])
        writer.graph.outputs = [negated]
    writer.graph = main
    x, keeps = writer.input("x", [2]), writer.input("keeps", [1], "bool")
    before, y, negated = (writer.tensor(name, [2]) for name in ("before", "y", "negated"))
    if initialised:
        writer.operator("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=start))
    writer.operator("READ_VARIABLE", [handle()], [before])
    writer.operator("ADD", [before, x], [y])
    choice = options("If", thenSubgraphIndex=branches[0], elseSubgraphIndex=branches[1])
    writer.operator("IF", [keeps, y], [negated], choice)
    return writer.finish(y, negated)

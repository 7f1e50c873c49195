"""Generated TFLite models with hybrid layers, 4-bit weights, an LSTM or a detector's end."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from support.operands import Input, data, noise
from support.tflite_models import SAME, Scaled, TfliteWriter, options, single_operator


def weights(*shape, axis=None, seed=0, reach=127):
    """int8 with one scale, or one for each position of `axis`."""
    random = np.random.default_rng([seed, *shape])
    scale = 0.004 if axis is None else random.uniform(0.002, 0.006, shape[axis])
    return Scaled(random.integers(-reach, reach + 1, shape, np.int8), scale, 0, axis or 0)


def _dense(axis=None, x=None, **fields):
    operands = x or data(3, 20), weights(7, 20, axis=axis), noise(7)
    return single_operator("FULLY_CONNECTED", *operands, table=options("FullyConnected", **fields))


def _filter(kind, table, filters, bias, **fields):
    table = options(table, strideH=2, strideW=1, padding=SAME, fusedActivationFunction=1, **fields)
    return single_operator(kind, data(2, 5, 6, 4), filters, noise(bias), table=table)


def _transposed():
    table = options("TransposeConv", strideH=2, strideW=2, padding=SAME)
    operands = [2, 6, 8, 5], weights(5, 3, 3, 4, axis=0), data(2, 3, 4, 4), noise(5)
    return single_operator("TRANSPOSE_CONV", *operands, table=table)


def _product(**fields):
    table = options("BatchMatMul", adjY=True, **fields)
    return single_operator("BATCH_MATMUL", data(2, 3, 9), weights(2, 5, 9), table=table)


def _lookup(axis):
    return single_operator("EMBEDDING_LOOKUP", Input(np.int32([4, 0, 4])), weights(5, 6, axis=axis))


def _with_nibbles(content, inputs):
    """The same model with its second tensor packed into 4 bits."""
    writer = TfliteWriter()
    writer.model = schema.ModelT.InitFromPackedBuf(content)
    (writer.graph,) = writer.model.subgraphs
    tensor = writer.graph.tensors[1]
    buffer = writer.model.buffers[tensor.buffer]
    nibbles = np.append(buffer.data & 15, np.zeros(len(buffer.data) % 2, np.uint8))
    tensor.type, buffer.data = schema.TensorType.INT4, nibbles[::2] | nibbles[1::2] << 4
    return writer.finish(*writer.graph.outputs), inputs


def _integer_layer(kind, table, image, filters):
    x = Scaled(Input((noise(*image) * 40).astype(np.int8)), 0.05, 3)
    bias = Scaled(np.arange(5, dtype=np.int32), np.float32(filters.scale) * np.float32(0.05))
    return single_operator(kind, x, filters, bias, table=table, dtype=Scaled("int8", 0.005, -2))


def lstm(*, hybrid=False, coupled=False, peepholes=False, projected=False, **fields):
    writer, x, cells = TfliteWriter(), noise(3, 4, 5), 6
    width, batch = 2 if projected else cells, x.shape[1 if fields.get("timeMajor") else 0]

    def matrix(*shape):
        name, drawn = (
            f"w{len(writer.graph.tensors)}",
            weights(*shape, seed=len(writer.graph.tensors)),
        )
        if hybrid:
            return writer.constant(name, drawn.value, quantization=drawn.table)
        return writer.constant(name, np.float32(drawn.value * drawn.scale))

    def by_gate(make, count=4):
        return [-1 if coupled and not gate else make(gate) for gate in range(count)]

    operands = [
        writer.input("x", x.shape),
        *by_gate(lambda gate: matrix(cells, x.shape[2])),
        *by_gate(lambda gate: matrix(cells, width)),
        *by_gate(lambda gate: matrix(cells) if peepholes else -1, 3),
        *by_gate(lambda gate: writer.constant(f"b{gate}", noise(4, cells)[gate])),
        *([matrix(width, cells), writer.constant("p", noise(width))] if projected else [-1, -1]),
        writer.tensor("h", [batch, width], isVariable=True),
        writer.tensor("c", [batch, cells], isVariable=True),
        *[-1] * 4,
    ]
    table = options("UnidirectionalSequenceLSTM", **{"fusedActivationFunction": 4, **fields})
    writer.operator("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, [y := writer.tensor("y")], table)
    return writer.finish(y), {"x": x}


def detector(*, quantized=False, **settings):
    writer, random, count = TfliteWriter(), np.random.default_rng(0), 60
    inputs = {"offsets": noise(1, count, 4), "scores": random.random((1, count, 4), np.float32)}
    fields = {name: {} for name in inputs}
    if quantized:
        for name, scale, zero_point in ("offsets", 0.04, 128), ("scores", 1 / 255, 0):
            inputs[name] = np.uint8(inputs[name] / scale + zero_point)
            fields[name] = {"quantization": Scaled(None, scale, zero_point).table}
    operands = [writer.input(name, x.shape, x.dtype, **fields[name]) for name, x in inputs.items()]
    anchors = random.uniform(0.2, 0.7, (count, 4)).astype(np.float32)
    if quantized:
        table = Scaled(None, 1 / 255).table
        operands.append(writer.constant("anchors", np.uint8(anchors * 255), quantization=table))
    else:
        operands.append(writer.constant("anchors", anchors))
    results = [writer.tensor(name) for name in ("boxes", "classes", "best", "count")]
    writer.operator("TFLite_Detection_PostProcess", operands, results)
    usual = {"max_detections": 8, "max_classes_per_detection": 1, "num_classes": 3}
    usual |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    usual |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.4}
    encoded = flexbuffers.Dumps(usual | settings)
    writer.graph.operators[0].customOptions = np.frombuffer(encoded, np.uint8)
    return writer.finish(*results), inputs


_CONV = options("Conv2D", strideH=1, strideW=1)
LAYERS = {
    "dense": _dense,
    "dense, asymmetric": lambda: _dense(asymmetricQuantizeInputs=True, fusedActivationFunction=1),
    "dense, by channel": lambda: _dense(axis=0),
    "dense, zeros": lambda: _dense(x=Input(np.zeros((2, 20), np.float32))),
    "dense, ties": lambda: _dense(x=Input(np.float32([[127, *np.arange(-9.5, 9)]]))),
    "convolution": lambda: _filter("CONV_2D", "Conv2D", weights(5, 3, 3, 4), 5),
    "convolution, by channel": lambda: _filter("CONV_2D", "Conv2D", weights(5, 3, 3, 4, axis=0), 5),
    "depthwise": lambda: _filter(
        "DEPTHWISE_CONV_2D", "DepthwiseConv2D", weights(1, 3, 3, 4, axis=3), 4, depthMultiplier=1
    ),
    "transposed": _transposed,
    "product": _product,
    "product, asymmetric": lambda: _product(asymmetricQuantizeInputs=True),
    "lookup": lambda: _lookup(None),
    "lookup, by row": lambda: _lookup(0),
    "4 bits, hybrid": lambda: _with_nibbles(
        *single_operator(
            "FULLY_CONNECTED",
            data(3, 20),
            weights(7, 20, reach=7),
            noise(7),
            table=options("FullyConnected"),
        )
    ),
    "4 bits, dense": lambda: _with_nibbles(
        *_integer_layer(
            "FULLY_CONNECTED", options("FullyConnected"), (3, 10), weights(5, 10, reach=7)
        )
    ),
    "4 bits, convolution": lambda: _with_nibbles(
        *_integer_layer("CONV_2D", _CONV, (1, 4, 4, 3), weights(5, 3, 3, 3, axis=0, reach=7))
    ),
    "lstm": lstm,
    "lstm, time first": lambda: lstm(timeMajor=True, cellClip=0.5, fusedActivationFunction=1),
    "lstm, everything": lambda: lstm(coupled=True, peepholes=True, projected=True, projClip=0.8),
    "lstm, hybrid": lambda: lstm(hybrid=True, peepholes=True, projected=True),
    "lstm, hybrid and asymmetric": lambda: lstm(hybrid=True, asymmetricQuantizeInputs=True),
    "detector": detector,
    "detector, quantised": lambda: detector(quantized=True),
    "detector, two classes a box": lambda: detector(max_classes_per_detection=2),
    "detector, by class": lambda: detector(use_regular_nms=True, detections_per_class=3),
    "detector, by class, few": lambda: detector(use_regular_nms=True, nms_score_threshold=0.98),
}
"""Each gives a file's content and its inputs."""

"""TFLite models that add sparse weights to their input."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from support.tflite_models import TfliteWriter

WEIGHTS = np.float32([[1, 2, 0, 0], [0, 3, 0, 0], [0, 0, 0, 0], [0, 0, 4, 5]])
ZEROS = {"x": np.zeros_like(WEIGHTS)}


def dense(size):
    return schema.DimensionMetadataT(schema.DimensionType.DENSE, size)


def compressed(segments, indices, vector="Int32Vector"):
    kind, table = getattr(schema.SparseIndexVector, vector), getattr(schema, f"{vector}T")
    return schema.DimensionMetadataT(
        schema.DimensionType.SPARSE_CSR, 0, kind, table(segments), kind, table(indices)
    )


def sparse_model(values, order, blocked, *levels):
    writer, sparsity = TfliteWriter(), schema.SparsityParametersT(order, blocked, list(levels))
    stored = writer.constant("stored", np.float32(values), sparsity=sparsity)
    writer.graph.tensors[stored].shape = list(WEIGHTS.shape)
    weights, y = (writer.tensor(name, WEIGHTS.shape) for name in ("weights", "y"))
    writer.operator("DENSIFY", [stored], [weights])
    writer.operator("ADD", [writer.input("x", WEIGHTS.shape), weights], [y])
    return writer.finish(y)


FORMS = {
    "rows": ([1, 2, 3, 4, 5], [0, 1], [], dense(4), compressed([0, 2, 3, 3, 5], [0, 1, 1, 2, 3])),
    "columns": (
        *([1, 2, 3, 4, 5], [1, 0], [], dense(4)),
        compressed([0, 1, 3, 4, 5], [0, 0, 1, 3, 3], "Uint8Vector"),
    ),
    "blocks": (
        *([1, 2, 0, 3, 0, 0, 4, 5], [0, 1, 2, 3], [0, 1], dense(2)),
        *(compressed([0, 1, 2], [0, 1], "Uint16Vector"), dense(2), dense(2)),
    ),
}

"""Sparse TFLite weights, against the dense ones and LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import twinfer
from support.tflite_models import TfliteWriter, run_litert

WEIGHTS = np.float32([[1, 2, 0, 0], [0, 3, 0, 0], [0, 0, 0, 0], [0, 0, 4, 5]])
ZEROS = {"x": np.zeros_like(WEIGHTS)}


def dense(size):
    return schema.DimensionMetadataT(schema.DimensionType.DENSE, size)


def compressed(segments, indices, vector="Int32Vector"):
    kind, table = getattr(schema.SparseIndexVector, vector), getattr(schema, f"{vector}T")
    return schema.DimensionMetadataT(
        schema.DimensionType.SPARSE_CSR, 0, kind, table(segments), kind, table(indices)
    )


def save(path, values, order, blocked, *levels):
    writer, sparsity = TfliteWriter(), schema.SparsityParametersT(order, blocked, list(levels))
    stored = writer.constant("stored", np.float32(values), sparsity=sparsity)
    writer.graph.tensors[stored].shape = list(WEIGHTS.shape)
    weights, y = (writer.tensor(name, WEIGHTS.shape) for name in ("weights", "y"))
    writer.operator("DENSIFY", [stored], [weights])
    writer.operator("ADD", [writer.input("x", WEIGHTS.shape), weights], [y])
    path.write_bytes(writer.finish(y))
    return path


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


@pytest.mark.parametrize("form", FORMS)
def test_sparse_weights_become_dense(form, tmp_path):
    path = save(tmp_path / "m.tflite", *FORMS[form])
    np.testing.assert_array_equal(run_litert(path.read_bytes(), ZEROS)["y"], WEIGHTS)
    np.testing.assert_array_equal(twinfer.load(path, "reference").run(ZEROS)["y"], WEIGHTS)


@pytest.mark.parametrize(
    ("segments", "indices"),
    [([0, 1, 1, 1, 1], [4]), ([0, 1, 1, 1, 1], [-1]), ([0, 1], [0]), ([0, 2, 2, 2, 2], [0, 1])],
)
def test_damaged_sparse_weights_are_refused(segments, indices, tmp_path):
    path = save(tmp_path / "m.tflite", [1], [0, 1], [], dense(4), compressed(segments, indices))
    with pytest.raises(twinfer.ModelError, match="damaged"):
        twinfer.load(path, "reference")

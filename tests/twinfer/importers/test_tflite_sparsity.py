"""Sparse TFLite weights, against the dense ones and LiteRT."""

import numpy as np
import pytest

import twinfer
from support.sparse_cases import FORMS, WEIGHTS, ZEROS, compressed, dense, sparse_model
from support.tflite_models import run_litert


def save(path, *form):
    path.write_bytes(sparse_model(*form))
    return path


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

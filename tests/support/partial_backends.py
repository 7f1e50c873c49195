"""Backends that accept few operators or none, installed as another package would install them."""

import sys

import numpy as np
import pytest

from twinfer import ops
from twinfer.backends import registry
from twinfer.numpy_backend.backend import NumpyBackend, NumpyWorkload


class Products(NumpyBackend):
    """Runs matrix products, and cannot even build a kernel for anything else."""

    name, is_exact, workload = "products", False, NumpyWorkload

    def refusal(self, node, network):
        return None if isinstance(node.op, ops.MatMul) else "it only multiplies matrices"

    def create_workloads(self, groups):
        assert all(isinstance(c.op, ops.MatMul) for group in groups for c in group.components)
        return [self.workload(group, group.inputs) for group in groups]


class _LosesTail(NumpyWorkload):
    def evaluate(self, op, operands):
        product = np.array(super().evaluate(op, operands)[0])
        if product.shape[-1] > 8:
            product[..., product.shape[-1] // 8 * 8 :] = 0
        return [product]


class Tail(Products):
    """Leaves the columns after the last whole vector of 8 at zero."""

    name, workload = "tail", _LosesTail


class Nothing(Products):
    name = "nothing"

    def refusal(self, node, network):
        return "it runs nothing yet"


@pytest.fixture
def partial_backends(tmp_path_factory, monkeypatch):
    """Installs `products`, `tail` and `nothing`, for this process and for those that it starts."""
    folder = tmp_path_factory.mktemp("site")
    record = folder / "partial-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: partial\nVersion: 1.0\n")
    entries = [f"{kind.name} = {__name__}:{kind.__name__}" for kind in (Products, Tail, Nothing)]
    (record / "entry_points.txt").write_text("\n".join(["[twinfer.backends]", *entries]))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", ":".join(filter(None, sys.path)))
    registry._installed.cache_clear()
    yield
    registry._installed.cache_clear()

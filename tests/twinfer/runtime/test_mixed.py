"""Execution over a list of backends."""

import pytest
from numpy.testing import assert_array_equal

import twinfer
from support.networks import answers, operands, run, two_by_two, variant
from twinfer import MemorySource, Padding, UnsupportedError, ops


def refuse_matmul(self, node, network):
    return "no products" if isinstance(node.op, ops.MatMul) else None


def transfers(plan):
    return [step.label for step in plan.steps if step.kind.value == "transfer"]


def test_each_layer_takes_the_first_backend_that_supports_it(backend):
    plan, _ = run(two_by_two(), [backend, twinfer.backend("reference")], *operands())
    assert {tensor.backend for tensor in plan.tensors.values()} == {backend}
    assert not transfers(plan)


@pytest.mark.parametrize("reference_first", [False, True])
@pytest.mark.parametrize(("imports", "label"), [(False, "CopyBetweenBackends"), (True, "Import")])
def test_an_edge_between_backends_gets_a_layer(backend, reference_first, imports, label):
    first, second = (backend, twinfer.backend("reference"))[:: -1 if reference_first else 1]
    first = variant(first, refusal=refuse_matmul)
    plan, outputs = run(
        two_by_two(), [first, second], *operands(1), import_between_backends=imports
    )
    owners = [plan.tensors[name].backend for name in ("aw", "p", "pw", "q")]
    assert owners == [second, first, second, first]
    assert transfers(plan) == [label] * 3
    assert_array_equal(outputs, answers(*operands(1)))


@pytest.mark.parametrize(
    "obstacle",
    [
        {"import_flags": MemorySource.DEVICE},
        {"padding": lambda self, group: dict.fromkeys(group.inputs + group.outputs, Padding(1))},
    ],
)
def test_an_edge_that_cannot_be_imported_is_copied(backend, obstacle):
    first = variant(twinfer.backend("reference"), refusal=refuse_matmul, **obstacle)
    plan, outputs = run(two_by_two(), [first, backend], *operands(1), import_between_backends=True)
    assert transfers(plan) == ["CopyBetweenBackends"] * 3
    assert_array_equal(outputs, answers(*operands(1)))


def test_every_unsupported_layer_is_listed(backend):
    with pytest.raises(UnsupportedError, match=r"(?s)'aw'.*no products.*'pw'.*no products"):
        twinfer.optimize(two_by_two(), [variant(backend, refusal=refuse_matmul)])

import pytest

from support.random_graphs import assert_faithful
from twinfer.compiler.passes import ROUNDING_PASSES, run_passes
from twinfer.graph.builder import NetworkBuilder


@pytest.fixture
def b():
    return NetworkBuilder()


@pytest.fixture
def rewrite(b):
    """Finish `b` with some outputs, run the named passes, and check every value."""

    def run(names, *outputs):
        for tensor in outputs:
            b.output(tensor)
        network = b.build()
        names = [names] if isinstance(names, str) else names
        result = run_passes(network, names)
        assert_faithful(network, result, exact=ROUNDING_PASSES.isdisjoint(names))
        return result

    return run


@pytest.fixture
def untouched(b):
    """Finish `b` with some outputs, and say whether the named pass leaves it as it is."""

    def run(name, *outputs):
        for tensor in outputs:
            b.output(tensor)
        network = b.build()
        return run_passes(network, [name]).nodes == network.nodes

    return run

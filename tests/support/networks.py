"""Tiny networks for tests of the runtime, and backends that behave unusually."""

import numpy as np

import twinfer
from support.handles import ADD, NEGATE, ramp
from twinfer import NetworkBuilder, ops

MATMUL = ops.MatMul()
WEIGHTS = np.float32([[1, 2], [0, 1]])


def two_by_two():
    """Inputs a and b; outputs p = a·W + b and q = −(p·W). Each is 2 × 2."""
    builder = NetworkBuilder()
    a, b = builder.input("a", (2, 2)), builder.input("b", (2, 2))
    weights = builder.constant(WEIGHTS, "w")
    p = builder.add(ADD, builder.add(MATMUL, a, weights, name="aw"), b, name="p")
    builder.output(p)
    builder.output(builder.add(NEGATE, builder.add(MATMUL, p, weights, name="pw"), name="q"))
    return builder.build()


def operands(seed=0):
    return ramp(2, 2, start=seed), ramp(2, 2, start=-3 * seed)


def answers(a, b):
    p = a @ WEIGHTS + b
    return p, -(p @ WEIGHTS)


def blanks(count=2):
    return [np.zeros((2, 2), np.float32) for _ in range(count)]


def variant(backend, **members):
    """A new backend on the same device, of a subclass that overrides `members`."""
    device = backend.device.entry.kind if backend.name == "opencl" else None
    return type("Variant", (type(backend),), members)(device)


def run(network, backends, *inputs, **options):
    """The plan and the outputs of one run."""
    optimized = twinfer.optimize(network, backends, options=twinfer.Options(**options))
    runtime = backends[0].create_runtime()
    network_id = runtime.load_network(optimized)
    declared = [network.types[tensor] for tensor in network.outputs.values()]
    outputs = [np.zeros(tensor.shape, tensor.dtype) for tensor in declared]
    runtime.enqueue_workload(network_id, enumerate(inputs), enumerate(outputs))
    return runtime.get_plan(network_id), outputs

"""Written by `twinfer reduce`. Fails for as long as the backend has the fault."""

import numpy as np

import twinfer
from twinfer import ops
from twinfer_harness.isolation import Job
from twinfer_harness.verdict import Verdict


def build():
    builder, inputs = twinfer.NetworkBuilder(), {}
    x1 = builder.input("x", (1, 33, 1, 1), "float32")
    inputs[x1] = np.array([
        0.25, -0.4375, -0.9375, -0.9375, 0.625, 0.8125, 0.1875, 0.4375, 0.0625, 0.875, 0.625, -1.0,
        0.6875, -0.9375, 0.4375, -0.625, 0.75, 0.0625, -0.375, -0.125, -0.9375, -0.75, 0.3125,
        0.3125, 0.25, -0.25, 1.0, 0.9375, 0.375, 0.3125, 0.375, -0.25, -0.75,
    ], "float32").reshape(1, 33, 1, 1)  # fmt: skip
    values = np.array([
        1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0,
        1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0,
    ], "float32").reshape(33, 1, 1, 1)  # fmt: skip
    c1 = builder.constant(values, name="w")
    t1 = builder.add(
        ops.Conv(
            ops.Window((1, 1), strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0))),
            groups=33,
        ),
        x1,
        c1,
        name="y",
    )
    builder.output(t1)
    return builder.build(), inputs


def test_the_backend_agrees_with_the_reference():
    network, inputs = build()
    job = Job(network, inputs=inputs, backend="faulty")
    result = job.run()
    assert result.verdict is not Verdict.DISAGREE, result.findings[0]

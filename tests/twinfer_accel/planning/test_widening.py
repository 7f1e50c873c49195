"""Bytes are widened where they are read."""

import numpy as np

import twinfer
from support.checking import Sketch
from twinfer import DataLayout, ops
from twinfer.compiler.options import options_for
from twinfer.compiler.pipeline import make_plan


def test_a_residual_block_and_its_sum_store_only_bytes():
    s = Sketch()

    def cast(x, dtype):
        return s.add(ops.Cast(np.dtype(dtype)), x)

    def layer(x):
        op = ops.Conv(ops.Window((1, 1)), 1, DataLayout.NHWC)
        return cast(s.add(op, x, s.w(8, 8, 1, 1, dtype="int8")), "int8")

    skip = layer(s.x(1, 4, 4, 8, dtype="int8"))
    parts = [s.f("mul", cast(x, "int32"), s.w(dtype="int32")) for x in (skip, layer(skip))]
    joined = cast(s.f("add", *parts), "int8")
    total = s.add(ops.Reduce(ops.Reduction.SUM, (1, 2)), cast(joined, "int32"))
    backends = [twinfer.backend("opencl", "cpu")]
    network = s.done(cast(total, "int8"))
    plan = make_plan(
        twinfer.optimize(network, backends, options=options_for(backends)), builds=False
    )
    stored = [x for step in plan.steps if step.kind.name == "KERNEL" for x in step.outputs]
    assert [plan.tensors[x].info.data_type for x in stored] == [np.int8] * 3

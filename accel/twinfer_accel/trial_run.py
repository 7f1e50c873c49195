"""The child process of `devices/trials.py`: runs a small model, and prints what went wrong."""

import json
import sys
import threading

import numpy as np

import twinfer
from twinfer import ops
from twinfer_accel.backend import OpenCLBackend
from twinfer_accel.devices import linker
from twinfer_accel.devices.device import open_entry
from twinfer_accel.devices.discovery import list_devices
from twinfer_accel.devices.trials import Way

_COLUMNS = 256
_RUNS = 6
"""A model's third run is its first replay."""


def _run(index: int, way: Way) -> None:
    entry = list_devices()[index]
    linker.trust(entry)
    device = open_entry(entry, way)
    # A CPU shares out only a run that is long enough, and a simulator is slow.
    shape = (2048 if device.target.is_cpu else 4, _COLUMNS)
    builder = twinfer.NetworkBuilder()
    x = builder.input("x", shape)
    sums = builder.add(ops.Reduce(ops.Reduction.SUM, (1,)), x)
    builder.output(builder.add(ops.Elementwise(ops.Function.SUB), x, sums), "y")
    model = twinfer.load(builder.build(), OpenCLBackend(index))

    random = np.random.default_rng(0)
    for _ in range(_RUNS):
        whole = random.integers(-100, 100, shape)
        found = model.run({"x": whole.astype(np.float32)})["y"]
        if not np.array_equal(found, whole - whole.sum(axis=1, keepdims=True)):
            raise twinfer.DeviceError("a sum of small whole numbers came out wrong")
        _wait_for_other_threads()
    if device.target.is_cpu:
        _multiply(index)


def _multiply(index: int) -> None:
    """Products of bytes and of bfloat16, which are in assembly on some CPUs."""
    x, w = np.random.default_rng(0).integers(-4, 4, (2, 8, 8), np.int8)
    builder = twinfer.NetworkBuilder()
    given = builder.input("x", x.shape, x.dtype)
    exact = builder.add(ops.MatMul(), given, builder.constant(w))
    stored = builder.add(ops.Cast(np.dtype(np.float32)), exact)
    builder.output(builder.add(ops.MatMul(), stored, builder.constant(w.astype(np.float32))), "y")
    model = twinfer.load(builder.build(), OpenCLBackend(index), precision="bfloat16")
    if not np.array_equal(model.run({"x": x})["y"], x.astype(np.int32) @ w @ w):
        raise twinfer.DeviceError("a product of small whole numbers came out wrong")


def _wait_for_other_threads() -> None:
    """A CPU's first run starts a thread that prepares the helpers of later runs."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and not thread.daemon:
            thread.join()


if __name__ == "__main__":
    order = json.load(sys.stdin)
    try:
        _run(order["device"], Way(order["way"]))
    except Exception as error:
        print(error)
        sys.exit(1)

"""A user's whole program: `first_result.py RUNTIME MODEL.onnx INPUT.npy OUTPUT.npy THREADS RUNS`.

It imports one runtime alone. It prints the time of its first result and its peak memory in KiB.
"""

import sys
import time

import numpy as np


def twinfer_runner(path, x, threads):
    import twinfer

    model = twinfer.load(path, "opencl", "cpu", {"input": x.shape})
    return lambda: next(iter(model.run({"input": x}).values()))


def onnxruntime_runner(path, x, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"input": x})[0]


def tinygrad_runner(path, x, threads):
    from tinygrad import Tensor
    from tinygrad.nn.onnx import OnnxRunner

    runner = OnnxRunner(path)
    return lambda: next(iter(runner({"input": Tensor(x)}).values())).numpy()


def main(runtime, path, source, destination, threads, runs):
    run = globals()[f"{runtime}_runner"](path, np.load(source), int(threads))
    result = run()
    finished = time.monotonic()
    for _ in range(int(runs) - 1):
        run()
    # Unlike getrusage's figure, this one leaves out the parent's memory.
    with open("/proc/self/status") as status:
        (peak,) = (line.split()[1] for line in status if line.startswith("VmHWM"))
    np.save(destination, result)
    print(finished, peak)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Runtimes with planted faults: ONNX Runtime, on a model that is changed behind twinfer's back.

As a program for `--backend command`: planted_runtimes.py MODEL INPUTS OUTPUTS NODE [FOLLOWER].
"""

import ctypes
import os
import sys
import time
from collections import Counter

import numpy as np
import onnx
from onnx import numpy_helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def honest(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options).run(None, inputs)


def fused_with(graph, node, follower):
    """Whether a chain of tensors that nothing else reads leads from `node` to `follower`."""
    reads = Counter([x for each in graph.node for x in each.input] + [y.name for y in graph.output])
    while node.name != follower:
        readers = [each for each in graph.node if node.output[0] in each.input]
        if not readers or reads[node.output[0]] != 1:
            return False
        (node,) = readers
    return True


def lossy(path, inputs, node, follower=None):
    """The weights of `node` lose their last index. With a `follower`, only if it can fuse."""
    model = onnx.load(path)
    for each in model.graph.node:
        if each.name == node and fused_with(model.graph, each, follower or node):
            (weights,) = (x for x in model.graph.initializer if x.name == each.input[1])
            values = numpy_helper.to_array(weights).copy()
            values[-1] = 0
            weights.CopyFrom(numpy_helper.from_array(values, weights.name))
    return honest(model.SerializeToString(), inputs)


def dying(path, inputs, node, how):
    if any(each.name == node for each in onnx.load(path).graph.node):
        print("about to fail", file=sys.stderr, flush=True)
        if how == "crash":
            ctypes.string_at(0)
        if how == "hang":
            time.sleep(600)
        raise RuntimeError("no kernel image")
    return honest(path, inputs)


def crashing_once(path, inputs, marker):
    if not os.path.exists(marker):
        os.mkdir(marker)
        os.abort()
    return honest(path, inputs)


def in_half(path, inputs):
    from twinfer import load

    return load(path, "reference", precision="float16").run(inputs)


if __name__ == "__main__":
    path, given, taken, *fault = sys.argv[1:]
    names = [x.name for x in onnx.load(path).graph.input]
    inputs = {name: np.load(f"{given}/{at}.npy") for at, name in enumerate(names)}
    for at, y in enumerate(lossy(path, inputs, *fault)):
        np.save(f"{taken}/{at}.npy", y)


def wrong_when_repeated(path, inputs, calls=[]):  # noqa: B006
    calls.append(path)
    return [y * np.float32(1.01 if calls.count(path) % 2 == 0 else 1) for y in honest(path, inputs)]


def only_whole(path, inputs, whole, node=None):
    """Runs the model `whole`, whatever it is given, on its first input."""
    given = {onnx.load(whole).graph.input[0].name: next(iter(inputs.values()))}
    return lossy(whole, given, node) if node else honest(whole, given)


def leaving(path, inputs):
    sys.exit(0)

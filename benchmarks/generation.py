"""A user's whole program: `generation.py RUNTIME DECODER.onnx THREADS [TOKENS]`.

It reads a prompt of 128 tokens, generates greedily, and prints its figures as JSON. The decoder is
any with `input_ids`, `attention_mask` and a `past_key_values` cache.
"""

import json
import statistics
import sys
import time

import numpy as np

PROMPT = np.resize([504, 3575, 282, 4649, 314, 7042, 28, 284, 260, 1798], (1, 128))


def twinfer_sequences(path, threads):
    import twinfer

    model = twinfer.load(path, "opencl", "cpu", threads=threads)

    def sequence():
        run = model.sequence().run
        return lambda inputs: run(inputs)["logits"]

    return sequence, model.input_names


def onnxruntime_sequences(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    pasts = {x.name: x.shape for x in session.get_inputs() if x.name.startswith("past")}
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]

    def sequence():
        cache = {name: np.zeros((1, x[1], 0, x[3]), np.float32) for name, x in pasts.items()}

        def run(inputs):
            logits, *presents = session.run(wanted, inputs | cache)
            cache.update(zip(pasts, presents))
            return logits

        return run

    return sequence, [x.name for x in session.get_inputs()]


def generate(run, names):
    """Each step's token, its seconds, and the start of its logits."""
    held, ids = 0, PROMPT
    while True:
        total = held + ids.shape[1]
        inputs = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64)}
        if "position_ids" in names:
            inputs["position_ids"] = np.arange(held, total)[None]
        start = time.perf_counter()
        logits = run(inputs)[0, -1]
        yield int(logits.argmax()), time.perf_counter() - start, logits[:256].tolist()
        held, ids = total, np.array([[logits.argmax()]])


def memory_mib(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


def main(runtime, path, threads, count=64):
    start = time.perf_counter()
    sequence, names = globals()[f"{runtime}_sequences"](path, int(threads))
    steps = generate(sequence(), names)
    made, first = [next(steps)], time.perf_counter() - start
    made += [next(steps) for _ in range(int(count) - 1)]
    tokens, seconds, logits = zip(*made)
    prompts = [next(generate(sequence(), names))[1] for _ in range(4)]
    figures = {"first": first, "second": seconds[1], "token": statistics.median(seconds[1:])}
    figures |= {"prompt": statistics.median(prompts[1:]), "peak": memory_mib("VmHWM")}
    print(json.dumps(figures | {"tokens": tokens, "logits": logits}))


if __name__ == "__main__":
    main(*sys.argv[1:])

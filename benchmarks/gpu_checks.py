"""`make check-gpu`: `twinfer check` on every row of the GPU's table, and on the real models.

Each runs with the schedules that come with the package, and again without them. Of the
transformers it takes one layer, since the others repeat its kernels. The second opinion is about
the import alone, so each model is asked about once, at its smallest batch.
"""

import argparse
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpu_decoder
import gpu_transformers
import numpy as np
from gpu_table import MINILM_PRECISIONS, TARGETS

from support.models import FLOAT_MODELS, QUANTIZED_MODELS, model_source
from support.more_models import MINILM_SHAPES, minilm
from twinfer_harness.cli.terminal import say


def source(name, batch, folder):
    """A benchmarked network's model, and the shapes to give it."""
    if name not in gpu_transformers.NETWORKS:
        return f"zoo:{name}", {"input": (batch, 3, 224, 224)}
    path = Path(folder, f"{name}-batch-{batch}.onnx")
    path.write_bytes(gpu_transformers.as_onnx(name, batch, depth=1).SerializeToString())
    return path, {}


def configurations(minilm_path, folder):
    """The arguments of each check, the longest first."""
    token = Path(folder, "token.npz")
    np.savez(token, **gpu_decoder.example_inputs(gpu_decoder.ONE_LAYER))
    for four_bit in False, True:
        path, _, _ = gpu_decoder.write(folder, four_bit, gpu_decoder.ONE_LAYER)
        yield [str(path), "--precision=float16", f"--input={token}", "--follow-lengths"]
    found = [
        (*source(name, batch, folder), precision)
        for name, precision, batch in sorted(TARGETS, key=lambda row: -row[2])
    ]
    found += [(minilm_path, MINILM_SHAPES, precision) for precision in MINILM_PRECISIONS]
    if os.environ.get("TWINFER_MODELS"):
        models = FLOAT_MODELS | dict.fromkeys(QUANTIZED_MODELS)
        files = [name for name in models if not name.startswith("zoo:")]
        found += [(model_source(name), models[name] or {}, "float32") for name in files]
    for model, shapes, precision in found:
        flags = (f"--shape={name}={','.join(map(str, shape))}" for name, shape in shapes.items())
        yield [str(model), f"--precision={precision}", *flags]


def checks(chosen, shipped):
    """The arguments and the tuning files of each check."""
    smallest = {arguments[0]: arguments for arguments in chosen}
    for arguments in chosen:
        alone = [*arguments, "--no-second-opinion"]
        yield arguments if arguments in smallest.values() else alone, shipped
        yield alone, "off"


def agrees(arguments, tuning, threads):
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "twinfer_harness", "check", "--no-bisect", *arguments],
        env={"OPENBLAS_NUM_THREADS": str(threads), **os.environ, "TWINFER_TUNING": tuning},
        capture_output=True,
        text=True,
    )
    verdict = f"exit {done.returncode}" if done.returncode else "agree"
    schedules = "untuned" if tuning == "off" else "shipped"
    say(f"{verdict}  {schedules}  {time.perf_counter() - start:3.0f} s  {shlex.join(arguments)}")
    for line in (done.stdout + done.stderr).splitlines() if done.returncode else ():
        say(line)
    return not done.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minilm", help="all-MiniLM-L6-v2 as ONNX, instead of fetching it")
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--only", default="", help="the checks whose arguments hold this pattern")
    parser.add_argument("--jobs", type=int, default=1, help="how many checks run at once")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        chosen = [
            [*arguments, f"--device={options.device}"]
            for arguments in configurations(options.minilm or minilm("model.onnx"), folder)
            if re.search(options.only, shlex.join(arguments))
        ]
        if not chosen:
            parser.error(f"no check holds {options.only!r}")
        threads = math.ceil(os.cpu_count() / options.jobs)
        # The folder holds no tuning file, so only the package's schedules apply.
        started = [pool.submit(agrees, *check, threads) for check in checks(chosen, folder)]
    passed = sum(check.result() for check in started)
    say(f"{passed} of {len(started)} agree")
    sys.exit(passed < len(started))


if __name__ == "__main__":
    main()

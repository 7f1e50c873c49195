"""`make check-arm`: check both twins on emulated aarch64 CPUs. It shows results, not speed."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import aarch64
from drivers import TWINFER, passes

from support.models import model_source

NEWEST = "max,sve=off,sme=off,pauth=off"
"""It has sdot and bfmmla. What is turned off is slow to emulate, and no kernel uses it."""
OLDEST = "cortex-a72"
"""A Raspberry Pi 4's, which has neither."""

QUANTIZED = "kws_ref_model.tflite"
FLOAT = "pretrainedResnet.tflite"
MODELS = [QUANTIZED, FLOAT, "hand_recrop.tflite"]
CASES = 50
PATIENCE = "--timeout=600"


def check(name, *flags):
    return [*TWINFER, "check", model_source(name), "--no-bisect", PATIENCE, *flags]


def pytest(name, *flags):
    return ["-m", "pytest", "-q", aarch64.PROJECT / "tests/twinfer_accel/kernels" / name, *flags]


def commands():
    """Each CPU's first command also tries its device, once for the rest."""
    instructions = aarch64.PROJECT / "ci/arm_instructions.py"
    return {
        NEWEST: [
            [instructions, "sdot", "bfmmla"],
            [*TWINFER, "fuzz", f"--cases={CASES}", PATIENCE],
            *map(check, MODELS),
            check(FLOAT, "--precision=bfloat16"),
            pytest("test_bfloat16_products.py"),
            pytest("test_integers.py", "-k", "this and (test_convolutions or test_products)"),
        ],
        OLDEST: [[instructions], check(QUANTIZED)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="how many commands run at once")
    options = parser.parse_args()
    if not os.environ.get("TWINFER_MODELS"):
        parser.error(f"set TWINFER_MODELS to a folder that holds {', '.join(MODELS)}")
    results = []
    with ThreadPoolExecutor(options.jobs) as pool:
        for cpu, (first, *others) in commands().items():
            name, environment = cpu.partition(",")[0], aarch64.environment(cpu)
            results.append(pool.submit(passes, name, environment, ["python", *first]))
            results[-1].result()
            results += [pool.submit(passes, name, environment, ["python", *x]) for x in others]
    passed = sum(run.result() for run in results)
    print(f"{passed} of {len(results)} commands pass")
    sys.exit(passed < len(results))


if __name__ == "__main__":
    main()

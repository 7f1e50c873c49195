"""Runs on an Arm CPU, and fails unless its products hold just the instructions that are named."""

import sys

import numpy as np

import twinfer
from support.checking import Sketch, assert_agrees
from twinfer import ops
from twinfer_accel.devices import trials

OPERATION = 0xFFE0FC00
"""The bits of these instructions that name no register."""
INSTRUCTIONS = {"sdot": 0x4E809400, "bfmmla": 0x6E40EC00}


def instructions_in(library):
    words = np.fromfile(library, "<u4") & OPERATION
    return {name for name, encoding in INSTRUCTIONS.items() if encoding in words}


def main():
    trials._SECONDS *= 10  # On a busy machine, an emulated trial could be taken for a hung one.
    backend, s = twinfer.backend("opencl", "cpu"), Sketch()
    if backend.device.target.is_launched:
        sys.exit("the assembly has failed its trial")
    sums = s.add(ops.MatMul(100), s.x(9, 21, dtype="uint8"), s.w(21, 19, dtype="int8"))
    network = s.done(sums, s.add(ops.MatMul(), s.cast(sums, "float32"), s.w(19, 11)))
    assert_agrees(network, backend, options=twinfer.Options(precision="bfloat16"))
    libraries = (program.code.path for program in backend.device._programs.values())
    found = set().union(*map(instructions_in, libraries))
    print(f"agree: two products, whose machine code has {' and '.join(sorted(found)) or 'neither'}")
    sys.exit(found != set(sys.argv[1:]))


if __name__ == "__main__":
    main()

"""Builds a program again from its PTX, if it hides instructions that OpenCL C may not hold."""

from collections.abc import Sequence

import pyopencl as cl

from twinfer_accel.kernels.gpu.hopper import instructions


def completed(program: cl.Program, source: str, options: Sequence[str]) -> cl.Program:
    """The program to launch, given the one that was built from `source`."""
    if not instructions.are_in(source):
        return program
    text = instructions.enabled(bytes(program.binaries[0]))
    second = cl.Program(program.context, program.devices, [text])
    second.build(list(options))
    return second

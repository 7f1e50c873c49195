"""Another CPU's schedules run here, with its instructions spelled in plain C."""

import re
from dataclasses import replace

import twinfer
from twinfer_accel.kernels.code import Code


def imitate(monkeypatch, **target):
    device, helper = twinfer.backend("opencl", "cpu").device, Code.helper

    def in_plain_c(code, text):
        helper(code, re.sub(r"defined\(__(AVX\w+|aarch64__)\)", "0", text))

    monkeypatch.setattr(device, "target", replace(device.target, **target))
    monkeypatch.setattr(device, "_programs", {})
    monkeypatch.setattr(Code, "helper", in_plain_c)

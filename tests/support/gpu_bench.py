"""A GPU with a chosen set of instructions and schedules."""

import random
from dataclasses import replace

import pytest

from support import chains, warpgroups, warps
from twinfer_accel.execution import building
from twinfer_accel.kernels.code import Code
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.hopper import chain
from twinfer_accel.kernels.gpu.hopper.instructions import WARPGROUPS
from twinfer_accel.kernels.gpu.hopper.product import WarpgroupProduct

INLINE_PTX = frozenset({*ptx.DEFINITIONS, ptx.BRAIN_FLOATS})


class Bench:
    """A GPU whose kernels take a random one of their schedules for which `wanted` holds."""

    def __init__(self, backend, monkeypatch):
        self.backend, self.monkeypatch = backend, monkeypatch
        self.keys, self.chosen = [], []

    def with_ptx(self, features=INLINE_PTX, **limits):
        device, generate = self.backend.device, building.generate
        if not device.is_emulated:
            if not features <= device.target.features:
                pytest.skip("this GPU lacks some of these instructions")
            self.monkeypatch.setattr(device, "target", replace(device.target, features=features))
            return self
        target = replace(device.target, features=features, **{"units": 32, **limits})
        self.monkeypatch.setattr(device, "target", target)
        self.monkeypatch.setattr(
            building, "generate", lambda *x: [(warps.portable(k), c) for k, c in generate(*x)]
        )
        return self

    def with_warpgroups(self):
        """Two multiprocessors take all tiles, so that even a small product has several rounds."""
        device, write = self.backend.device, WarpgroupProduct.write
        self.with_ptx(frozenset({*INLINE_PTX, WARPGROUPS}), max_group=640)
        self.monkeypatch.setattr(device, "target", replace(device.target, units=2))

        def write_with_scratch(product):
            product._code.scratch(2 * warpgroups.GROUP_BYTES // 4)
            write(product)

        if device.is_emulated:
            self.monkeypatch.setattr(WarpgroupProduct, "write", write_with_scratch)
        return self

    def with_chains(self):
        device = self.backend.device
        if not device.is_emulated:
            return self.with_ptx(device.target.features | {chain.FEATURE})
        target = replace(device.target, features=frozenset({chain.FEATURE}))
        self.monkeypatch.setattr(device, "target", target)
        chains.emulate(self.monkeypatch)
        return self

    def portable(self):
        device = self.backend.device
        self.monkeypatch.setattr(device, "target", replace(device.target, features=frozenset()))
        return self

    def picking(self, seed, wanted=lambda schedule: True):
        def choose(code, key, ranked, if_legal):
            schedules = [x for x in ranked() if wanted(x)] or ranked()
            self.keys.append(key)
            self.chosen.append(random.Random(f"{seed}{key}").choice(schedules))
            assert if_legal(tuple(self.chosen[-1])) == self.chosen[-1]
            return self.chosen[-1]

        self.monkeypatch.setattr(Code, "choose", choose)
        return self

    def kinds(self):
        return {key.split()[0] for key in self.keys}

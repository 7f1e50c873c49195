"""The plan diff's sweep finds what a comparison of every pair would."""

import numpy as np

from twinfer.backends.plan import Lifetime
from twinfer_harness.diffs.plans import _Occupancy


def test_every_overlap_of_live_blocks_is_found():
    random, occupancy, blocks, counts = np.random.default_rng(0), _Occupancy(), [], set()
    for number in range(500):
        start, size, steps = random.integers((0, 1, 0), (60, 12, 6)).tolist()
        extent, life = (
            range(start, start + size),
            Lifetime(("x",), number // 2, number // 2 + steps),
        )
        expected = [
            other
            for other, (taken, last) in enumerate(blocks)
            if last >= life.first and not taken.isdisjoint(extent)
        ]
        assert occupancy.add(number, extent, life) == expected
        blocks.append((set(extent), life.last))
        counts.add(len(expected))
    assert {0, 1, 2, 3} <= counts

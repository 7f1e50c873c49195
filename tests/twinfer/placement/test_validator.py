from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twinfer.errors import PlanError
from twinfer.placement.blocks import MemBin, MemBlock, MemoryStrategy
from twinfer.placement.validator import StrategyValidator, validate

A = MemBlock(0, 2, 10, offset=0, index=0)
B = MemBlock(2, 4, 10, offset=10, index=1)
C = MemBlock(3, 5, 10, offset=0, index=2)
GIVEN = [replace(block, offset=0) for block in (A, B, C)]


class Fixed(MemoryStrategy):
    def __init__(self, bins):
        self.bins = bins

    def optimize(self, blocks):
        return self.bins


@pytest.mark.parametrize(
    "bins",
    [[MemBin([A, B, C], 20)], [MemBin([A, C], 10), MemBin([replace(B, offset=0)], 64)]],
    ids=["adjacent in time and bytes", "same offset in another bin"],
)
def test_a_valid_plan_is_passed_on(bins):
    assert StrategyValidator(Fixed(bins)).optimize(GIVEN) is bins


FAULTS = {
    "missing": ([MemBin([A, B], 20)], r"block 2 .* is not placed"),
    "no bins": ([], r"block 0 .* is not placed"),
    "in two bins": ([MemBin([A, B, C], 20), MemBin([C], 10)], r"block 2 .* placed 2 times"),
    "unknown": ([MemBin([A, B, C, MemBlock(9, 9, 1, 0, 7)], 20)], r"block 7 .* not one of"),
    "shrunk": ([MemBin([A, B, replace(C, mem_size=9)], 20)], r"altered to block 2 \(9 bytes"),
    "born late": ([MemBin([A, B, replace(C, start_of_life=4)], 20)], r"altered .* steps 4 to 5"),
    "dies early": ([MemBin([A, B, replace(C, end_of_life=4)], 20)], r"altered .* steps 3 to 4"),
    "past the end": ([MemBin([A, B, C], 19)], r"block 1 .* outside bin 0, which has 19 bytes"),
    "before the start": ([MemBin([replace(A, offset=-1), B, C], 20)], r"block 0 .* offset -1"),
    "negative bin": ([MemBin([A, B, C], 20), MemBin([], -1)], r"bin 1 has a negative size"),
    "one byte for one step": (
        [MemBin([A, replace(B, offset=9), C], 20)],
        r"block 0 .* and block 1 .* share bytes \[9, 10\) of bin 0 at step 2",
    ),
    "from below": (
        [MemBin([A, B, replace(C, offset=1)], 20)],
        r"block 1 .* and block 2 .* share bytes \[10, 11\) of bin 0 at step 3",
    ),
}


@pytest.mark.parametrize(("bins", "message"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_named(bins, message):
    with pytest.raises(PlanError, match=message):
        StrategyValidator(Fixed(bins)).optimize(GIVEN)


@pytest.mark.parametrize("block", [MemBlock(1, 0, 4), MemBlock(0, 1, -4)])
def test_an_impossible_block_is_refused(block):
    with pytest.raises(PlanError, match="negative size or a reversed lifetime"):
        validate([block], [MemBin([block], 4)])


def test_a_strategy_cannot_hide_a_block_by_dropping_it_from_its_input():
    class Forgetful(MemoryStrategy):
        def optimize(self, blocks):
            blocks.clear()
            return []

    with pytest.raises(PlanError, match="not placed"):
        StrategyValidator(Forgetful()).optimize([A])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(*[st.integers(0, top) for top in (6, 3, 4, 12)]), max_size=8))
def test_overlaps_are_those_of_a_cell_by_cell_check(rows):
    blocks = [MemBlock(t, t + n, size, at, i) for i, (t, n, size, at) in enumerate(rows)]
    cells = [
        {(step, byte) for step in range(t, t + n + 1) for byte in range(at, at + size)}
        for t, n, size, at in rows
    ]
    if any(a & b for a, b in combinations(cells, 2)):
        with pytest.raises(PlanError, match="share bytes"):
            validate(blocks, [MemBin(blocks, 16)])
    else:
        validate(blocks, [MemBin(blocks, 16)])

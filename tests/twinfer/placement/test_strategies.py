import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twinfer.errors import ArgumentError
from twinfer.placement.blocks import MemBin, MemBlock, min_possible_memory
from twinfer.placement.search import SearchStrategy
from twinfer.placement.strategies import (
    ConstantMemoryStrategy,
    GreedyOffsetStrategy,
    SingleAxisPriorityList,
)
from twinfer.placement.validator import StrategyValidator

every_strategy = pytest.mark.parametrize(
    "strategy",
    [ConstantMemoryStrategy(), SingleAxisPriorityList(), GreedyOffsetStrategy(), SearchStrategy()],
    ids=lambda strategy: type(strategy).__name__,
)

BLOCKS = [
    MemBlock(0, 1, 20, index=0),
    MemBlock(1, 2, 30, index=1),
    MemBlock(2, 3, 10, index=2),
    MemBlock(3, 4, 30, index=3),
    MemBlock(0, 4, 5, index=4),
]

block_lists = st.lists(
    st.tuples(st.integers(-3, 20), st.integers(0, 8), st.integers(0, 12)), max_size=25
).map(lambda rows: [MemBlock(t, t + n, 64 * size, 7, i) for i, (t, n, size) in enumerate(rows)])
examples = settings(derandomize=True, deadline=None, max_examples=40)


def layout(bins):
    return [(b.mem_size, [(block.index, block.offset) for block in b.mem_blocks]) for b in bins]


def live_together(a, b):
    return a.start_of_life <= b.end_of_life and b.start_of_life <= a.end_of_life


def test_constant_gives_each_block_a_bin():
    assert layout(ConstantMemoryStrategy().optimize(BLOCKS)) == [
        (20, [(0, 0)]),
        (30, [(1, 0)]),
        (10, [(2, 0)]),
        (30, [(3, 0)]),
        (5, [(4, 0)]),
    ]


def test_single_axis_shares_bins_over_time():
    assert layout(SingleAxisPriorityList().optimize(BLOCKS)) == [
        (30, [(1, 0), (3, 0)]),
        (20, [(0, 0), (2, 0)]),
        (5, [(4, 0)]),
    ]


def test_greedy_takes_the_lowest_free_offset():
    assert layout(GreedyOffsetStrategy().optimize(BLOCKS)) == [
        (55, [(0, 30), (1, 0), (2, 30), (3, 0), (4, 50)])
    ]


@every_strategy
def test_no_blocks_need_no_bins(strategy):
    assert strategy.optimize([]) == []


@every_strategy
def test_empty_blocks_need_no_bytes(strategy):
    bins = StrategyValidator(strategy).optimize([MemBlock(0, 1, 0), MemBlock(1, 2, 0, index=1)])
    assert {mem_bin.mem_size for mem_bin in bins} == {0}


@every_strategy
@pytest.mark.parametrize(
    ("block", "message"),
    [
        (MemBlock(0, 1, -1, index=3), "block 3 has a negative size"),
        (MemBlock(2, 1, 8, index=3), "block 3 ends at step 1, before it starts at step 2"),
    ],
)
def test_impossible_blocks_are_refused(strategy, block, message):
    with pytest.raises(ArgumentError, match=message):
        strategy.optimize([block])


@every_strategy
@examples
@given(block_lists)
def test_plans_are_valid_and_aligned(strategy, blocks):
    bins = StrategyValidator(strategy).optimize(blocks)
    assert sum(mem_bin.mem_size for mem_bin in bins) >= min_possible_memory(blocks)
    assert all(block.offset % 64 == 0 for mem_bin in bins for block in mem_bin.mem_blocks)


@examples
@given(block_lists)
def test_greedy_follows_its_definition(blocks):
    placed = []
    for block in sorted(blocks, key=lambda block: -block.mem_size):
        taken = [(b.offset, b.offset + b.mem_size) for b in placed if live_together(b, block)]
        offset = 0
        while any(low < offset + block.mem_size and offset < high for low, high in taken):
            offset += 64
        placed.append(replace(block, offset=offset))
    bins = GreedyOffsetStrategy().optimize(blocks)
    assert {block for mem_bin in bins for block in mem_bin.mem_blocks} == set(placed)


@examples
@given(block_lists)
def test_single_axis_follows_its_definition(blocks):
    bins = [[] for _ in blocks]
    for block in sorted(blocks, key=lambda block: -block.mem_size):
        free = next(b for b in bins if not any(live_together(other, block) for other in b))
        free.append(replace(block, offset=0))
    expected = [MemBin(blocks, blocks[0].mem_size) for blocks in bins if blocks]
    assert SingleAxisPriorityList().optimize(blocks) == expected


@every_strategy
@pytest.mark.full
def test_ten_thousand_blocks(strategy):
    draw = random.Random(0).randint
    blocks = [MemBlock(i, i + draw(1, 3), draw(1, 999), index=i) for i in range(10_000)]
    bins = StrategyValidator(strategy).optimize(blocks)
    assert sum(len(mem_bin.mem_blocks) for mem_bin in bins) == 10_000

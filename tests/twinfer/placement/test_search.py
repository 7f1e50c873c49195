import random
import zlib
from dataclasses import replace
from statistics import geometric_mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.models import data_file
from twinfer.errors import ArgumentError
from twinfer.placement.blocks import MemBlock, min_possible_memory
from twinfer.placement.bundles import Bundle, glue, singles
from twinfer.placement.lifetimes import section_spans
from twinfer.placement.parts import Part, split
from twinfer.placement.search import DEFAULT_EFFORT, THOROUGH_EFFORT, SearchStrategy
from twinfer.placement.skyline import SkylineSearch, Tactic
from twinfer.placement.strategies import GreedyOffsetStrategy, make_bin
from twinfer.placement.validator import StrategyValidator, validate
from twinfer_harness.inputs.buffer_table import read_table

ENDLESS = 10**18


def numbered(rows):
    return [MemBlock(*row, index=i) for i, row in enumerate(rows)]


def plan(blocks, effort=DEFAULT_EFFORT):
    (arena,) = StrategyValidator(SearchStrategy(effort)).optimize(blocks)
    return arena


def greedy_size(blocks):
    return GreedyOffsetStrategy().optimize(blocks)[0].mem_size


def dice(seed):
    """Built on `random()`, the one method whose sequence Python promises to keep."""
    source = random.Random(seed)
    return lambda low, high: low + int(source.random() * (high - low + 1))


def cut_square(seed, pieces):
    """A square of side 1,000 cut into rectangles, so the optimum is 1,000."""
    roll, rows = dice(seed), [(0, 999, 1000)]
    while len(rows) < pieces:
        rows.sort(key=lambda row: (row[1] - row[0]) * row[2])
        start, end, size = rows.pop(roll(len(rows) * 2 // 3, len(rows) - 1))
        if roll(0, 1) and end > start:
            cut = roll(start, end - 1)
            rows += [(start, cut, size), (cut + 1, end, size)]
        else:
            cut = roll(0, size)
            rows += [(start, end, cut), (start, end, size - cut)]
    return numbered(rows)


def brim_full(seed, steps, capacity):
    """Random blocks that add up to `capacity` at every step, and may not fit in it."""
    roll, rows, load = dice(seed), [], [0] * (steps + 3)
    for step in range(steps):
        while load[step] < capacity:
            end, size = step + roll(0, 3), roll(1, min(capacity // 2, capacity - load[step]))
            rows.append((step, end, size))
            load[step : end + 1] = [used + size for used in load[step : end + 1]]
    return numbered(rows)


def network(seed, kind, tensors=300):
    roll, rows, kept = dice(seed), [], []

    def layer(*inputs):
        for i in inputs:
            rows[i][1] = len(rows)
        rows.append([len(rows), len(rows), 64 * roll(1, 12) * (tensors * 2 - len(rows))])
        return len(rows) - 1

    x = layer()
    while len(rows) < tensors:
        if kind == "dense":
            features = [x]
            for _ in range(roll(2, 8)):
                features.append(layer(layer(*features)))
            x = layer(*features)
        else:
            x = layer(x, layer(layer(x)))
        if kind == "outputs" or (kind == "pyramid" and roll(0, 15) == 0):
            kept.append(layer(x))
    for skip in reversed(kept):
        x = layer(x, skip)
    return numbered(rows)


def fits_by_enumeration(blocks, capacity):
    """Tries every offset of every block, in order of birth."""
    states = {frozenset()}
    for block in sorted(blocks, key=lambda block: block.start_of_life):
        live = {frozenset(b for b in state if b[0] >= block.start_of_life) for state in states}
        states = {
            state | {(block.end_of_life, at, at + block.mem_size)}
            for state in live
            for at in range(capacity - block.mem_size + 1)
            if all(high <= at or at + block.mem_size <= low for _, low, high in state)
        }
    return bool(states)


def test_sections_are_the_largest_sets_of_live_blocks():
    blocks = numbered([(0, 10, 1), (2, 3, 1), (3, 4, 1), (7, 50, 1), (60, 60, 1)])
    assert section_spans(blocks) == [(0, 2), (0, 1), (0, 1), (1, 2), (2, 3)]


def test_parts_separate_above_a_block_that_spans_them():
    spans = [(0, 6), (0, 2), (1, 3), (3, 5), (4, 6), (2, 4)]
    assert split(spans, [9, 1, 1, 1, 1, 0]) == [Part([0], 0), Part([1, 2], 9), Part([3, 4], 9)]


def test_blocks_glue_into_rectangles():
    bundles = glue(singles([(0, 1), (0, 1), (1, 3), (2, 4)], [2, 3, 5, 5]))
    assert bundles == [Bundle((0, 3), 5, [(0, 0), (1, 2), (2, 0)]), Bundle((2, 4), 5, [(3, 0)])]


def test_search_mends_a_chain_that_greedy_gets_wrong():
    blocks = numbered([(0, 1, 5), (1, 2, 3), (2, 3, 4), (3, 4, 5)])
    assert greedy_size(blocks) == 12
    arena = plan(blocks)
    assert (arena.mem_size, [block.offset for block in arena.mem_blocks]) == (9, [3, 0, 5, 0])


def test_no_effort_is_no_search():
    blocks = cut_square(0, 60)
    assert 1000 < plan(blocks, 0).mem_size <= greedy_size(blocks)


def test_negative_effort_is_refused():
    with pytest.raises(ArgumentError, match="effort"):
        SearchStrategy(-1)


@pytest.mark.parametrize("kind", ["residual", "dense", "pyramid", "outputs"])
@pytest.mark.parametrize("seed", range(3))
def test_networks_reach_the_lower_bound(kind, seed):
    blocks = network(seed, kind)
    assert plan(blocks).mem_size == min_possible_memory(blocks)


@pytest.mark.parametrize("seed", range(3))
def test_a_cut_square_is_put_together_with_pieces_missing(seed):
    blocks = [block for block in cut_square(seed, 200) if block.index % 20]
    assert plan(blocks, THOROUGH_EFFORT).mem_size <= 1000 < greedy_size(blocks)


def test_the_skyline_search_is_exact():
    answers = []
    for seed in range(320, 370):
        blocks = brim_full(seed, steps=12, capacity=6)
        sizes = [block.mem_size for block in blocks]
        search = SkylineSearch(section_spans(blocks), sizes)
        tactic = Tactic(bool(seed % 2), sizes, fit_bonus=seed % 3, hint=None)
        fits = search.attempt(6, tactic, ENDLESS, ENDLESS)
        assert fits == fits_by_enumeration(blocks, 6), seed
        answers.append(fits)
        assert fits or search.attempt(7, tactic, ENDLESS, ENDLESS)
        validate(blocks, [make_bin(blocks, search.offsets)])
    assert set(answers) == {True, False}


def test_search_ends_when_the_lower_bound_is_out_of_reach():
    blocks = brim_full(350, steps=12, capacity=6)
    assert not fits_by_enumeration(blocks, 6)
    assert plan(blocks, ENDLESS).mem_size == 7


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 2**32), st.integers(1, 25), st.integers(2, 60), st.integers(0, 30_000))
def test_any_effort_gives_a_valid_plan_no_worse_than_greedy(seed, steps, capacity, effort):
    blocks = brim_full(seed, steps, capacity)
    assert capacity <= plan(blocks, effort).mem_size <= greedy_size(blocks)


def test_a_plan_depends_on_nothing_but_the_blocks_and_the_effort():
    blocks = brim_full(1, steps=15, capacity=500)
    strategy = SearchStrategy(200_000)
    (arena,) = strategy.optimize(blocks)
    assert strategy.optimize(blocks) == [arena]
    offsets = [block.offset for block in arena.mem_blocks]
    assert (arena.mem_size, zlib.crc32(str(offsets).encode())) == (561, 4014750294)


def test_sizes_beyond_machine_integers_scale_the_plan():
    blocks = network(0, "residual", 40)
    huge = [replace(block, mem_size=block.mem_size << 70) for block in blocks]
    assert plan(huge).mem_size == plan(blocks).mem_size << 70


@pytest.mark.full
def test_the_minimalloc_instances():
    ratios = []
    for name in "ACEGIK":
        blocks = read_table(data_file("TWINFER_ALLOCATION", f"{name}.1048576.csv")).blocks
        size = plan(blocks, THOROUGH_EFFORT).mem_size
        assert size <= 1048576, name
        ratios.append(size / min_possible_memory(blocks))
    assert geometric_mean(ratios) <= 1.08

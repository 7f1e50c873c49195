"""How long a tile takes, roughly. It picks the untuned schedule, and orders a search.

Each term is the time of the busiest multiprocessor if one thing were the only limit. The terms
overlap, so their weights were fitted to the times of trials on an H100.
"""

from twinfer_accel.kernels.gpu.ptx import WARP
from twinfer_accel.kernels.gpu.tiles import FRAGMENT, LANES, Layout, Unit
from twinfer_accel.kernels.index import ceil_div
from twinfer_accel.kernels.target import Target

_LATENCY = 500
_CACHE_BYTES = 32
"""What a multiprocessor gets from the shared cache in a cycle."""
_SCHEDULERS, _WARPS, _REGISTERS, _LOCAL_MEMORIES = 4, 64, 65536, 4.5
"""Of one multiprocessor. Its local memory is counted in what one group may have."""


def cycles(layout: Layout, target: Target) -> float:
    problem, tile, stages = layout.problem, layout.tile, layout.stages
    on_cores, terms = problem.unit is Unit.TENSOR_CORES, tile.depth // tile.slices
    if on_cores:
        sums = tile.rows * tile.columns // WARP
        products = 6 * sums * terms / (LANES * FRAGMENT)
        reads = (tile.rows + tile.columns) * terms / FRAGMENT**2
        registers = sums + (tile.rows + tile.columns) // 2
    else:
        sums = tile.rows * tile.columns
        products = sums * terms / problem.unit.value
        reads = (tile.rows + tile.columns) * terms / problem.chunk
        registers = sums + LANES * tile.rows + tile.columns
    lefts, rights = tile.height * layout.left_chunks, layout.right_lines * layout.right_chunks
    left_rounds, right_rounds = ceil_div(lefts, layout.threads), ceil_div(rights, layout.threads)
    registers += 32 + 2 * left_rounds
    registers += LANES * (left_rounds + right_rounds) * (not problem.copies_async)
    stage = products + reads + left_rounds * problem.left_cost + 3 * right_rounds + 12
    ending = sums * (6 / tile.slices + 1.5 * layout.exchanges) + 60 + 15 * left_rounds

    groups, warps = (
        ceil_div(layout.tiles * tile.splits, target.units),
        ceil_div(layout.threads, WARP),
    )
    resident = min(
        _REGISTERS // (registers * warps * WARP),
        int(_LOCAL_MEMORIES * target.local_bytes / layout.local_bytes),
        _WARPS // max(warps, 2),
    )
    waves, results = ceil_div(groups, max(resident, 1)), tile.height * tile.width
    ahead = tile.buffers - 1 if problem.copies_async else 1
    meeting = 3 * _LATENCY + 4 * results * (groups + tile.splits) / _CACHE_BYTES
    weighted = {
        "issuing stages": (0.62, 0.4, groups * warps * stages * stage / _SCHEDULERS),
        "issuing the ending": (1.88, 1.3, groups * warps * ending / _SCHEDULERS),
        "fetching": (0.99, 0.8, groups * stages * (lefts + rights) * 16 / _CACHE_BYTES),
        "short rows": (0.15, 0, groups * stages * tile.height * max(4 - layout.left_chunks, 0)),
        "one warp's chain": (0.81, 0.35, waves * (stages * stage + ending)),
        "waiting for stages": (0.5, 0.6, waves * stages * _LATENCY / ahead),
        "barriers": (6, 80, groups * stages),
        "exchanging": (0.22, 0.1, groups * results * layout.exchanges * tile.slices / 16),
        "adding splits": (1.03, 1.26, meeting * (tile.splits > 1)),
        "cold code": (0.54, 1.5, min(stage, 1500) + ending),
        "spills": (0.005, 0.01, groups * warps * stages * stage * max(registers - 200, 0)),
    }
    return sum((cores if on_cores else plain) * term for plain, cores, term in weighted.values())

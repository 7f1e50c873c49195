"""A contraction on a GPU: tiles in local memory, and a block of sums in each item's registers."""

import math
from collections.abc import Sequence
from functools import partial

from twinfer.graph import ops
from twinfer_accel.kernels.code import Address
from twinfer_accel.kernels.contraction import Contraction, Convolution
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.gpu import multipliers, ptx
from twinfer_accel.kernels.gpu.hopper import floats, ranking
from twinfer_accel.kernels.gpu.hopper.instructions import ROWS, WARPGROUPS
from twinfer_accel.kernels.gpu.hopper.product import WarpgroupProduct
from twinfer_accel.kernels.gpu.hopper.tiles import MOST_TERMS, RingLayout, WarpgroupTile
from twinfer_accel.kernels.gpu.keys import key_of, result_types
from twinfer_accel.kernels.gpu.multipliers import Multiplier, as_narrow
from twinfer_accel.kernels.gpu.staging import LeftStager, PackedStager, RunTimeStager, Stager
from twinfer_accel.kernels.gpu.sums import Sums
from twinfer_accel.kernels.gpu.tiles import FRAGMENT, LANES, Layout, Problem, Unit
from twinfer_accel.kernels.gpu.tilings import legal_tile, ranked_tiles
from twinfer_accel.kernels.gpu.vectors import WIDEST
from twinfer_accel.kernels.index import Index, Variable, unflatten
from twinfer_accel.kernels.scalars import FLOAT, INT, highest, lowest

CHEAP = {ops.Function.ADD, ops.Function.SUB, ops.Function.MUL, ops.Function.CLAMP}
_COSTLY_FUNCTION = 20
"""Instructions of any other elementwise function."""

_MULTIPLIERS: dict[Unit, type[Multiplier]] = {
    Unit.SCALAR: multipliers.Scalar,
    Unit.DOT4: multipliers.Dot4,
    Unit.TENSOR_CORES: multipliers.TensorCores,
}


def write(product: Contraction) -> None:
    kernel, code = product.kernel, product.kernel.code
    problem = _problem(product)
    space = problem, kernel.target
    code.may_alias = False
    kind = problem.unit.name.lower() + "+async" * problem.copies_async
    if _suits_warpgroups(product, problem):
        kind += "+tf32" * problem.rounds_factors
        key = key_of(kernel, f"{kind}+{WARPGROUPS} {product.method}".strip())
        tile = code.choose(key, partial(ranking.ranked, *space), partial(ranking.legal, *space))
    else:
        kind = kind if kernel.target.features else "portable"
        key = key_of(kernel, f"{kind} {product.method}".strip())
        tile = code.choose(key, partial(ranked_tiles, *space), partial(legal_tile, *space))
    if isinstance(tile, WarpgroupTile):
        WarpgroupProduct(product, RingLayout(problem, tile)).write()
    else:
        _write_staged(product, Layout(problem, tile))


def _suits_warpgroups(product: Contraction, problem: Problem) -> bool:
    kernel = product.kernel
    if WARPGROUPS not in kernel.target.features or problem.terms > MOST_TERMS:
        return False
    if product.weights is None:
        return False
    if problem.unit is Unit.TENSOR_CORES:
        return problem.copies_async
    left = product.left_address(product.left(*product.anywhere(), Index())[0])
    return (
        left is not None
        and left.dtype == FLOAT
        and problem.terms >= (floats.STAGE if problem.rounds_factors else floats.FEWEST_TERMS)
        and problem.rows >= ROWS
        and floats.can_split(product.weights)
    )


def _write_staged(product: Contraction, layout: Layout) -> None:
    code, problem, tile = product.kernel.code, layout.problem, layout.tile
    group, thread = code.work_group(layout.tiles * tile.splits, layout.threads)
    split, number = unflatten(group, (tile.splits, layout.tiles))
    number = code.index("tile", number, layout.tiles)
    batch, band, panel = unflatten(number, layout.grid)
    if isinstance(product, Convolution):
        # Its batches share cache lines, so they run side by side.
        batches, bands, panels = layout.grid
        band, batch, panel = unflatten(number, (bands, batches, panels))
    multiplier = _MULTIPLIERS[problem.unit](product, layout, thread)
    if layout.stages:
        right = RunTimeStager if product.weights is None else PackedStager
        stagers = LeftStager(multiplier, batch, band), right(multiplier, batch, panel)
        _pipeline(multiplier, stagers, split * layout.stages)
    Sums(multiplier, number, (batch, band, panel)).write(split)


def _pipeline(multiplier: Multiplier, stagers: Sequence[Stager], first: Index) -> None:
    """While one stage is multiplied, the next ones are on their way to the other buffers."""
    code, layout = multiplier.code, multiplier.layout
    ahead = min(layout.tile.buffers - 1, layout.stages)
    is_async = any(stager.is_async for stager in stagers)
    if is_async:
        code.helper(ptx.DEFINITIONS[ptx.ASYNC_COPY])

    def buffer(stage: Index) -> Index:
        return stage % layout.buffers * layout.buffer

    def fetch(stage: Index) -> None:
        for stager in stagers:
            stager.declare()
        if stage.low < layout.stages:
            with code.when(stage.within(0, layout.stages)):
                own = code.index("next", stage, layout.stages)
                for stager in stagers:
                    stager.fetch(first + own, buffer(own))
        if is_async:
            code.line("END_BATCH();")

    def deposit(stage: Index) -> None:
        if stage.low < layout.stages and not all(stager.is_async for stager in stagers):
            with code.when(stage.within(0, layout.stages)):
                for stager in stagers:
                    stager.deposit(buffer(stage))

    with code.block(), code.loop("stage", ahead, unroll=ahead) as stage:
        fetch(stage)
        deposit(stage)
    with code.block(), code.loop("stage", layout.stages, unroll=1) as stage:
        if is_async:
            code.line(f"AWAIT_ALL_BATCHES_BUT({ahead - 1});")
        code.barrier()
        fetch(stage + ahead)
        multiplier.multiply(buffer(stage))
        deposit(stage + ahead)


def _problem(product: Contraction) -> Problem:
    kernel, target = product.kernel, product.kernel.target
    batch, row, tap = product.anywhere()
    k = Variable("k", product.depth)
    coords, guards = product.left(batch, row, tap, Index.of(k))
    guards += product.uses_tap(batch, tap)
    left = product.left_address(coords)
    right = None
    if product.weights is None:
        right = kernel.address(product.w, product.right(batch, tap, Index(), Index()))
    unit = _unit(product, _is_narrow(kernel, left), _is_narrow(kernel, right))
    chunk = LANES * unit.value
    pieces = chunk // math.gcd(product.depth, chunk)
    is_whole = (
        left is not None
        and pieces == 1
        and left.offset.step(k) == 1
        and left.dtype.itemsize * chunk == WIDEST
        and kernel.code.alignment(left + Index.of(k) * -1) == WIDEST
    )
    is_plain = product.dtype == FLOAT or (unit is Unit.DOT4 and not (guards and product.zero_point))
    copies_async = is_whole and is_plain and ptx.ASYNC_COPY in target.features
    cost = pieces * (3 + 6 * bool(guards) + 3 * (not copies_async)) if left else 120
    sizes = (product.batches, product.rows, product.columns, product.terms)
    ending = _ending_cost(kernel), _ending_bytes(product)
    # Winograd's transforms would magnify the rounding.
    rounds = kernel.group.context.precision == "tf32" and unit is Unit.SCALAR and not product.method
    return Problem(unit, *sizes, product.dtype.itemsize, cost, copies_async, *ending, rounds)


def _ending_cost(kernel: Fused) -> int:
    """Roughly, the instructions that the epilogue takes for each result."""
    components, cost = kernel.group.components, 0
    for component in components[components.index(kernel.anchor) :]:
        if isinstance(component.op, ops.Elementwise):
            cost += 2 if component.op.function in CHEAP else _COSTLY_FUNCTION
    return cost // sum(isinstance(c.op, ops.Filter | ops.MatMul) for c in components)


def _ending_bytes(product: Contraction) -> int:
    """For each result: its store, and the load of any operand as large, such as a residual."""
    kernel, group = product.kernel, product.kernel.group
    size = math.prod(kernel.shape(product.y))
    operands = {x for c in group.components if isinstance(c.op, ops.Elementwise) for x in c.sources}
    infos = [group.context.infos[x] for x in group.inputs if x in operands]
    loaded = sum(info.data_type.itemsize for info in infos if math.prod(info.shape) >= size)
    return loaded + max(dtype.itemsize for dtype in result_types(kernel))


def _is_narrow(kernel: Fused, address: Address | None) -> bool:
    return address is not None and address.dtype == kernel.narrow


def _unit(product: Contraction, left_is_half: bool, right_is_half: bool) -> Unit:
    kernel, features = product.kernel, product.kernel.target.features
    weights, x = product.weights, kernel.dtype(product.x)
    if product.terms < FRAGMENT:
        return Unit.SCALAR
    # Tensor cores cut their sums short instead of rounding. Only a half result hides that bias.
    if (
        ptx.multiplies(kernel.group.context.precision, features)
        and kernel.target.max_group >= 4 * ptx.WARP
        and left_is_half
        and all(dtype == kernel.narrow for dtype in result_types(kernel))
        and (right_is_half if weights is None else as_narrow(weights, kernel.narrow) is not None)
    ):
        return Unit.TENSOR_CORES
    if (
        ptx.DOT4 in features
        and product.dtype == INT
        and x.itemsize == 1
        and lowest(x) <= product.zero_point <= highest(x)
        and weights is not None
        and multipliers.byte_offset(weights) is not None
    ):
        return Unit.DOT4
    return Unit.SCALAR

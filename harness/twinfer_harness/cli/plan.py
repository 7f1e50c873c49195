"""`twinfer plan`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import twinfer
from twinfer.compiler.options import options_for
from twinfer.compiler.pipeline import make_plan
from twinfer.errors import ArgumentError
from twinfer.placement.blocks import MemBin, MemBlock, MemoryStrategy, min_possible_memory
from twinfer.placement.search import THOROUGH_EFFORT
from twinfer_harness.cli import options
from twinfer_harness.cli.outputs import destinations
from twinfer_harness.cli.terminal import progress, say, table
from twinfer_harness.inputs.buffer_table import read_table
from twinfer_harness.inputs.noise import read_on_noise
from twinfer_harness.results.findings import Naming
from twinfer_harness.system.destinations import PLACED_TABLE
from twinfer_harness.system.files import write_text

_SIMPLE = (
    twinfer.ConstantMemoryStrategy,
    twinfer.SingleAxisPriorityList,
    twinfer.GreedyOffsetStrategy,
)


def plan(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A model, or a .csv of id,lower,upper,size.")
    ],
    output: Annotated[
        Path | None, typer.Option(help="For a .csv: write a copy with an offset column.")
    ] = None,
    backend: options.BackendOption = None,
    device: options.DeviceOption = None,
    shape: options.ShapeOption = None,
    signature: options.SignatureOption = None,
    precision: options.PrecisionOption = options.Precision.FLOAT32,
) -> None:
    """Show steps, lifetimes and offsets, and each strategy's arena against the lower bound."""
    if Path(model).suffix.lower() in (".csv", ".tsv", ".txt"):
        with destinations({PLACED_TABLE: output}, [model]):
            _plan_buffers(Path(model), output)
        return
    if output:
        raise ArgumentError("--output writes a copy of a .csv of buffers, and this is a model")
    with progress(f"Planning {model}"):
        network, _ = read_on_noise(model, options.parse_shapes(shape), signature)
        backends = [twinfer.backend(name, device) for name in options.backend_names(backend)]
        optimized = twinfer.optimize(network, backends, options=options_for(backends, precision))
        builds = any(x.has_workspaces for x in backends)
        naming = Naming(make_plan(optimized, builds=builds), optimized.network)
    options.say_what_runs(network, naming.plan, backends)
    _show_steps(naming)
    _show_strategies(naming.plan.create_memory_profile(), naming.plan.bins)


def _plan_buffers(path: Path, output: Path | None) -> None:
    buffers = read_table(path)
    with progress(f"Planning {path}"):
        bins = _place(twinfer.SearchStrategy(THOROUGH_EFFORT), buffers.blocks)
    placed = sorted((block for bin_ in bins for block in bin_.mem_blocks), key=lambda b: b.index)
    if output:
        write_text(output, buffers.with_offsets([block.offset for block in placed]))
    else:
        rows = (
            (name, block.start_of_life, block.end_of_life + 1, block.mem_size, block.offset)
            for name, block in zip(buffers.ids, placed)
        )
        table(("id", "lower", "upper", "size", "offset"), rows, range(1, 5))
        say("")
    _show_strategies(buffers.blocks, bins)


def _place(strategy: MemoryStrategy, blocks: Sequence[MemBlock]) -> list[MemBin]:
    return twinfer.StrategyValidator(strategy).optimize(blocks)


def _show_steps(naming: Naming) -> None:
    plan = naming.plan
    lives = {root: life for life in plan.lifetimes for root in life.roots}
    rows = []
    for position, step in enumerate(plan.steps):
        for name in step.outputs or step.inputs:
            where: tuple[object, ...] = ("", "", "", "constant")
            if tensor := plan.tensors.get(name):
                life, info = lives[tensor.root], tensor.info
                offset = plan.placements[tensor.root].offset + info.offset_first_element
                role = "" if name == life.roots[0] else "in place"
                if tensor.parent:
                    role = "window"
                size = info.tensor_type.size * info.data_type.itemsize
                where = (f"{life.first}-{life.last}", offset, size, f"{info.tensor_type} {role}")
            label = step.label if len(step.label) <= 40 else step.label[:37] + "..."
            rows.append((position, *where, label, naming.tensor(name)))
    table(("step", "live", "offset", "bytes", "stored as", "runs", "tensor"), rows, range(4))
    say("")


def _show_strategies(blocks: Sequence[MemBlock], searched: Sequence[MemBin]) -> None:
    bound = min_possible_memory(blocks)
    results = {strategy.__name__: _place(strategy(), blocks) for strategy in _SIMPLE}
    results["SearchStrategy (used)"] = list(searched)
    rows: list[tuple[object, ...]] = []
    for name, bins in results.items():
        size = sum(bin_.mem_size for bin_ in bins)
        rows.append((name, len(bins), size, f"{size / bound if bound else 1:.3f}"))
    rows.append(("lower bound", "", bound, "1.000"))
    table(("strategy", "buffers", "arena bytes", "over bound"), rows, range(1, 4))

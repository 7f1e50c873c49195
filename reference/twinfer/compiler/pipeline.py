"""The stages from a network to a plan. Each takes a frozen value and gives the next.

They are listed in two functions, since a caller may load one optimised network several ways.
"""

from collections.abc import Sequence
from dataclasses import replace

from twinfer.backends import registry
from twinfer.backends.base import Backend
from twinfer.backends.plan import Plan
from twinfer.compiler import planner, storage
from twinfer.compiler.assignment import OptimizedNetwork, assign, insert_transfers, with_loops_for
from twinfer.compiler.grouping import group
from twinfer.compiler.options import Options
from twinfer.compiler.passes import run_passes
from twinfer.compiler.passes.half_weights import round_weights_to_half
from twinfer.compiler.passes.integer_sums import sum_in_integers
from twinfer.errors import ArgumentError
from twinfer.graph.network import Network
from twinfer.placement.blocks import MemoryStrategy
from twinfer.placement.search import SearchStrategy


def optimize(
    network: Network,
    backends: Sequence[Backend | str],
    debug: bool = False,
    options: Options | None = None,
) -> OptimizedNetwork:
    """Rewrite a copy of `network`, and give each layer to the first of `backends` that runs it.

    With `debug` nothing is fused or overwritten in place, so a callback can see every layer.
    """
    if isinstance(backends, str) or not backends:
        raise ArgumentError("optimize() needs a list of at least one backend")
    chosen = tuple(registry.backend(b) if isinstance(b, str) else b for b in backends)
    options = options or Options()
    if debug:
        options = replace(options, fusion=False, in_place=False)

    rewritten = with_loops_for(chosen[0], network)
    if chosen[0].sums_in_integers and options.fusion and options.precision == "float32":
        rewritten = sum_in_integers(rewritten)
    rewritten = run_passes(rewritten, options.passes)
    rewritten = chosen[0].lay_out(rewritten)
    half_weights: frozenset[str] = frozenset()
    if options.narrow_type is not None:
        rewritten, rounded = round_weights_to_half(rewritten, options.narrow_type)
        # With bfloat16 any factor may be rounded, so no step needs to name its weights.
        half_weights = rounded if options.precision == "float16" else frozenset()
    owners = assign(rewritten, chosen)
    rewritten, owners = insert_transfers(rewritten, owners, options)
    return OptimizedNetwork(
        network=rewritten,
        inputs={name: network.types[name] for name in network.inputs},
        outputs={name: network.types[tensor] for name, tensor in network.outputs.items()},
        signature=network.signature,
        owners=owners,
        backends=chosen,
        options=options,
        debug=debug,
        half_weights=half_weights,
    )


def make_plan(
    optimized: OptimizedNetwork,
    strategy: MemoryStrategy | None = None,
    *,
    imports_inputs: bool = False,
    imports_outputs: bool = False,
    earlier: Plan | None = None,
    builds: bool = True,
) -> Plan:
    """The steps of `optimized` with their workloads, and the place of every tensor.

    The workloads of an `earlier` plan of the same network are reused where they fit. Without
    `builds`, nothing is compiled, so the plan lacks its workloads and their workspaces.
    """
    outline = storage.Outline(group(optimized))
    outline = storage.use_caller_memory(outline, optimized, imports_inputs, imports_outputs)
    outline = storage.pad(outline)
    outline = storage.share_transfers(outline)
    outline = storage.make_windows(outline, optimized)
    plan = storage.lay_out_tensors(outline, optimized)
    plan = planner.order_steps(plan, optimized)
    plan = planner.declare_lifetimes(plan, optimized)
    if builds:
        plan = planner.build_workloads(plan, optimized, earlier)
        plan = planner.add_workspaces(plan)
    return planner.place(plan, strategy or SearchStrategy())

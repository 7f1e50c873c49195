"""Faults of a decoder: in its lengths, its positions, its packed weights and its cache."""

from collections.abc import Callable

import numpy as np

from twinfer.api.lengths.caches import CacheMemory
from twinfer.backends.fusion.stream import KernelComponentGroup as Group
from twinfer.backends.plan import StepKind
from twinfer.backends.workload import WorkingMemDescriptor
from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer_harness.selftest.faults.packing import change_constant
from twinfer_harness.selftest.planting import Devices, Family, Original, Patches, Planter
from twinfer_harness.selftest.sites import Site

family = Family("lengths", needs_a_decoder=True)

_TABLE, _SCALES = 0, 1


def _lengths_input(site: Site) -> str:
    return site.model.inputs[-1]


def _looks_up_angles(site: Site) -> bool:
    """The other table is that of the tokens."""
    gathers = (node for node in site.step.nodes if isinstance(node.op, ops.Gather))
    return any(
        site.model.types[node.output].dtype.kind == "f" and node.inputs[1] not in site.model.inputs
        for node in gathers
    )


def _cache_of(site: Site) -> str | None:
    """The input whose new rows this step hands over."""
    if site.step.kind is not StepKind.OUTPUT:
        return None
    name = list(site.model.outputs)[site.position - len(site.plan.steps)]
    return name.replace("present", "past_key_values") if name in site.model.signature.kept else None


@family.fault(
    lambda site: site.is_kernel and _lengths_input(site) in site.operands, on=Devices.BOTH
)
def length_off_by_one(planter: Planter) -> None:
    slot = list(planter.site.operands).index(_lengths_input(planter.site))

    def shorten(launch: Callable[[], None], handles: WorkingMemDescriptor) -> None:
        with handles.inputs[slot].mapped() as lengths:
            lengths -= 1
        launch()
        with handles.inputs[slot].mapped() as lengths:
            lengths += 1

    planter.change_launch(shorten)


@family.kernel_fault(_looks_up_angles, on=Devices.BOTH)
def wrong_position(patches: Patches, group: Group) -> None:
    change_constant(patches, group, _TABLE, lambda table: np.roll(table, 1, 0), ops.Gather)


@family.kernel_fault(lambda site: site.runs(ops.Dequantize), on=Devices.BOTH)
def wrong_block_scale(patches: Patches, group: Group) -> None:
    def first_for_last(scales: Array) -> Array:
        scales[-1, -1] = scales[0, 0]
        return scales

    change_constant(patches, group, _SCALES, first_for_last, ops.Dequantize)


def _change_cache(planter: Planter, change: Callable[[Array, int], None]) -> None:
    """After each append, call `change` on the site's cache and the position of its last row."""

    def run(original: Original, *given: object) -> object:
        outputs, held, memory = original(*given)
        resident = held[_cache_of(planter.site)]
        with resident.at_capacity().window().mapped() as elements:
            change(np.moveaxis(elements, -2, 0), resident.shape[-2] - 1)
        planter.confirm()
        return outputs, held, memory

    planter.wrap(CacheMemory, "run", run)


@family.fault(lambda site: bool(_cache_of(site)), on=Devices.BOTH)
def stale_cache_row(planter: Planter) -> None:
    def repeat_the_previous(rows: Array, last: int) -> None:
        rows[last] = rows[last - 1]

    _change_cache(planter, repeat_the_previous)


@family.fault(lambda site: bool(_cache_of(site)), on=Devices.BOTH)
def row_written_past_the_length(planter: Planter) -> None:
    def write_one_more(rows: Array, last: int) -> None:
        rows[last + 1] = rows[last]

    _change_cache(planter, write_one_more)

"""Constants that reach a kernel in the wrong order, or damaged."""

from collections.abc import Callable

import numpy as np

from twinfer.backends.fusion.stream import KernelComponentGroup as Group
from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer_accel.kernels.fused import Fused
from twinfer_harness.selftest.planting import Family, Original, Patches
from twinfer_harness.selftest.sites import Site

family = Family("packing")

_WEIGHTS, _BIAS, _MULTIPLIERS = 1, 2, 1


def change_constant(
    patches: Patches,
    group: Group,
    slot: int,
    change: Callable[[Array], Array],
    kind: type[ops.Op] = ops.Filter,
) -> None:
    """`change` gets a copy, and its result takes the constant's shape and type."""
    chosen = [c.sources[slot] for c in group.components if isinstance(c.op, kind)]

    def constant(original: Original, kernel: Fused, tensor: int) -> Array | None:
        value: Array | None = original(kernel, tensor)
        if value is None or tensor not in chosen:
            return value
        return change(value.copy()).astype(value.dtype).reshape(value.shape)

    patches.wrap(Fused, "constant", constant)


def _filters(site: Site) -> bool:
    return site.runs(ops.Filter)


def _filters_floats(site: Site) -> bool:
    return _filters(site) and site.is_float


def _has_taps(site: Site) -> bool:
    return isinstance(site.anchor, ops.Filter) and max(site.anchor.window.kernel) > 1


@family.kernel_fault(_has_taps)
def filter_flipped(patches: Patches, group: Group) -> None:
    change_constant(patches, group, _WEIGHTS, lambda w: w[..., ::-1, ::-1])


@family.kernel_fault(lambda site: _has_taps(site) and getattr(site.anchor, "groups", 0) == 1)
def weights_in_another_layout(patches: Patches, group: Group) -> None:
    change_constant(patches, group, _WEIGHTS, lambda w: np.moveaxis(w, 1, -1))


@family.kernel_fault(_filters)
def last_term_dropped(patches: Patches, group: Group) -> None:
    def drop(weights: Array) -> Array:
        weights[:, -1, -1, -1] = 0
        return weights

    change_constant(patches, group, _WEIGHTS, drop)


@family.kernel_fault(_filters_floats)
def weights_rounded_to_half(patches: Patches, group: Group) -> None:
    change_constant(patches, group, _WEIGHTS, lambda w: w.astype(np.float16))


@family.kernel_fault(_filters_floats)
def one_bit_of_one_weight(patches: Patches, group: Group) -> None:
    def flip(weights: Array) -> Array:
        weights.reshape(-1).view(np.uint32)[weights.size // 2] ^= 1 << 16
        return weights

    change_constant(patches, group, _WEIGHTS, flip)


@family.kernel_fault(_filters)
def bias_dropped(patches: Patches, group: Group) -> None:
    change_constant(patches, group, _BIAS, np.zeros_like)


@family.kernel_fault(_filters)
def bias_of_the_next_channel(patches: Patches, group: Group) -> None:
    change_constant(patches, group, _BIAS, lambda bias: np.roll(bias, -1))


@family.kernel_fault(lambda site: site.runs(ops.Rescale))
def one_multiplier_for_all_channels(patches: Patches, group: Group) -> None:
    change_constant(patches, group, _MULTIPLIERS, lambda m: np.full_like(m, m[0]), ops.Rescale)

"""Mistakes in Winograd's convolution, whose bound is wider than that of the plain sum."""

from collections.abc import Callable
from unittest import mock

import numpy as np

from twinfer.backends.fusion.stream import KernelComponentGroup as Group
from twinfer.graph.types import Array
from twinfer_accel.kernels import winograd
from twinfer_accel.kernels.cpu import winograd as cpu_winograd
from twinfer_accel.kernels.gpu import winograd as gpu_winograd
from twinfer_harness.selftest.planting import Devices, Family, Original, Patches

family = Family("Winograd")
_fault = family.kernel_fault(lambda site: site.uses_winograd, on=Devices.BOTH)


def _change_filters(patches: Patches, change: Callable[[Original, Array, int], Array]) -> None:
    for module in cpu_winograd, gpu_winograd:
        patches.wrap(module, "transformed", change)


@_fault
def filters_transformed_transposed(patches: Patches, group: Group) -> None:
    _change_filters(patches, lambda transform, w, size: transform(w.swapaxes(2, 3), size))


@_fault
def transformed_filters_rounded_to_half(patches: Patches, group: Group) -> None:
    def rounded(transform: Original, filters: Array, size: int) -> Array:
        return np.asarray(transform(filters, size), np.float16).astype(np.float32)

    _change_filters(patches, rounded)


@_fault
def output_transform_misses_a_term(patches: Patches, group: Group) -> None:
    short = {size: (*rows[:-1], (*rows[-1][:-1], 0)) for size, rows in winograd.OUTPUT.items()}
    patches.enter_context(mock.patch.dict(winograd.OUTPUT, short))


@_fault
def partial_patches_never_stored(patches: Patches, group: Group) -> None:
    def finish(original: Original, cut: winograd.Patches, *given: object) -> None:
        whole = [extent - extent % cut.size for extent in cut.extents]
        with mock.patch.object(cut, "extents", whole):
            original(cut, *given)

    patches.wrap(winograd.Patches, "finish", finish)

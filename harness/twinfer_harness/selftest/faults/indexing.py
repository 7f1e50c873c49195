"""Kernels that read or write in the wrong place."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

from twinfer.backends.fusion.stream import KernelComponentGroup as Group
from twinfer.graph import ops
from twinfer.graph.types import Shape
from twinfer_accel.kernels.code import Code
from twinfer_accel.kernels.contraction import Convolution
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Coords, Index, Point, flatten
from twinfer_harness.selftest.faults.mutations import Store, change_operators, change_stores
from twinfer_harness.selftest.planting import Devices, Family, Original, Patches
from twinfer_harness.selftest.sites import Site

family = Family("indexing")


def _shape(group: Group) -> Shape:
    return group.context.infos[group.outputs[0]].shape


def _window(site: Site) -> ops.Window:
    op = site.anchor
    return op.window if isinstance(op, ops.Conv | ops.Pool) else ops.Window((1,))


def _is_padded(site: Site) -> bool:
    return any(map(any, _window(site).pads))


def _is_padded_product(site: Site) -> bool:
    return _is_padded(site) and getattr(site.anchor, "groups", 0) == 1 and not site.uses_winograd


def _shifted(op: ops.Filter | ops.Pool) -> dict[str, object]:
    *outer, (before, after) = op.window.pads
    shift = -1 if before else 1
    return {"window": replace(op.window, pads=(*outer, (before + shift, after - shift)))}


def _store_below(patches: Patches, axis: int, stop: int) -> None:
    def guarded(kernel: Fused, store: Store, point: Point, value: str) -> None:
        with kernel.code.when([f"{point.coords[axis]} < {stop}"]):
            store(point, value)

    change_stores(patches, guarded)


@family.kernel_fault(lambda site: site.shape[-1] % 4 > 0)
def channel_tail_dropped(patches: Patches, group: Group) -> None:
    _store_below(patches, -1, _shape(group)[-1] // 4 * 4)


@family.kernel_fault(lambda site: site.shape[-2] > 1)
def last_row_dropped(patches: Patches, group: Group) -> None:
    _store_below(patches, -2, _shape(group)[-2] - 1)


@family.kernel_fault(lambda site: True)
def one_element_zeroed(patches: Patches, group: Group) -> None:
    shape = _shape(group)

    def zeroed(kernel: Fused, store: Store, point: Point, value: str) -> None:
        store(point, f"{flatten(point.coords, shape)} == {math.prod(shape) // 2} ? 0 : {value}")

    change_stores(patches, zeroed)


@family.kernel_fault(lambda site: len(site.shape) == 4 and site.shape[1] == site.shape[2] > 1)
def height_and_width_swapped(patches: Patches, group: Group) -> None:
    def swapped(kernel: Fused, store: Store, point: Point, value: str) -> None:
        image, row, column, channel = point.coords
        store(point.at((image, column, row, channel)), value)

    change_stores(patches, swapped)


def _store_one_past(patches: Patches, shape: Shape, axes: range) -> None:
    """The elements that are last on all of `axes` are also stored one place further on."""

    def overrun(kernel: Fused, store: Store, point: Point, value: str) -> None:
        store(point, value)
        with kernel.code.when([f"{point.coords[axis]} == {shape[axis] - 1}" for axis in axes]):
            store(point.at((*point.coords[:-1], point.coords[-1] + 1)), value)

    change_stores(patches, overrun)


@family.kernel_fault(lambda site: site.result.parent is not None and not any(site.result.origin))
def store_overruns_a_window(patches: Patches, group: Group) -> None:
    _store_one_past(patches, _shape(group), range(-1, 0))


@family.kernel_fault(lambda site: site.result.parent is None, on=Devices.EMULATED)
def store_overruns_the_tensor(patches: Patches, group: Group) -> None:
    _store_one_past(patches, _shape(group), range(len(_shape(group))))


@family.kernel_fault(_is_padded)
def padding_off_by_one(patches: Patches, group: Group) -> None:
    change_operators(patches, group, ops.Conv | ops.Pool, _shifted)


@family.kernel_fault(lambda site: site.runs(ops.ConvTranspose))
def transposed_padding_off_by_one(patches: Patches, group: Group) -> None:
    change_operators(patches, group, ops.ConvTranspose, _shifted)


@family.kernel_fault(_is_padded_product)
def border_reads_the_next_row(patches: Patches, group: Group) -> None:
    def left(original: Original, product: Convolution, *at: Any) -> tuple[Coords, list[str]]:
        coords, _ = original(product, *at)
        extents = product.kernel.shape(product.x)[1:-1]
        pixel: Index = flatten(coords[1:-1], extents)
        return coords, pixel.within(0, math.prod(extents))

    patches.wrap(Convolution, "left", left)


@family.kernel_fault(lambda site: max(_window(site).dilations) > 1)
def dilation_ignored(patches: Patches, group: Group) -> None:
    change_operators(
        patches, group, ops.Conv, lambda op: {"window": replace(op.window, dilations=())}
    )


@family.kernel_fault(lambda site: max(_window(site).strides) > 1)
def stride_ignored(patches: Patches, group: Group) -> None:
    change_operators(
        patches, group, ops.Conv | ops.Pool, lambda op: {"window": replace(op.window, strides=())}
    )


@family.kernel_fault(lambda site: site.runs(ops.Resize))
def half_pixel_forgotten(patches: Patches, group: Group) -> None:
    def from_the_corner(op: ops.Resize) -> dict[str, object]:
        return {"axes": tuple(axis and replace(axis, start=Fraction(0)) for axis in op.axes)}

    change_operators(patches, group, ops.Resize, from_the_corner)


@family.kernel_fault(lambda site: any(k.local_bytes for k in site.kernels), on=Devices.EMULATED)
def barriers_missing(patches: Patches, group: Group) -> None:
    patches.set(Code, "barrier", lambda code: None)

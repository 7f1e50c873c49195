"""Inputs and outputs that are copied wrongly, or at the wrong time."""

from collections.abc import Callable

import numpy as np

from twinfer.backends.plan import StepKind
from twinfer.graph.types import Array
from twinfer.tensors.handles import TensorHandle
from twinfer_accel.execution.stream import OpenCLStream
from twinfer_harness.selftest.planting import Devices, Effect, Family, Original, Planter
from twinfer_harness.selftest.sites import Site

family = Family("transfers")


def _is_input(site: Site) -> bool:
    return site.step.kind is StepKind.INPUT


def _is_output(site: Site) -> bool:
    return site.step.kind is StepKind.OUTPUT


def _replace_copy(planter: Planter, copy: Callable[[TensorHandle, Array], None]) -> None:
    def transfer(
        original: Original, stream: OpenCLStream, handle: TensorHandle, array: Array
    ) -> None:
        if handle.get_tensor().label == planter.site.stored:
            planter.confirm()
            copy(handle, array)
        else:
            original(stream, handle, array)

    planter.wrap(OpenCLStream, "upload" if _is_input(planter.site) else "download", transfer)


@family.fault(_is_input)
def upload_one_element_short(planter: Planter) -> None:
    def upload(handle: TensorHandle, array: Array) -> None:
        with handle.mapped() as elements:
            elements.flat[:-1] = array.flat[:-1]

    _replace_copy(planter, upload)


@family.fault(lambda site: _is_input(site) and len(site.shape) == 4)
def upload_in_another_layout(planter: Planter) -> None:
    def upload(handle: TensorHandle, array: Array) -> None:
        with handle.mapped() as elements:
            elements[...] = np.moveaxis(array, 1, -1).reshape(array.shape)

    _replace_copy(planter, upload)


@family.fault(_is_input, Effect.CERTAIN, on=Devices.EMULATED)
def write_after_unmap(planter: Planter) -> None:
    def upload(handle: TensorHandle, array: Array) -> None:
        with handle.mapped() as elements:
            pass
        np.copyto(elements, array)

    _replace_copy(planter, upload)


@family.fault(lambda site: _is_output(site) and site.is_float)
def download_through_half(planter: Planter) -> None:
    def download(handle: TensorHandle, array: Array) -> None:
        with handle.mapped() as elements:
            np.copyto(array, elements.astype(np.float16))

    _replace_copy(planter, download)


@family.fault(_is_output, on=Devices.EMULATED)
def read_before_the_map_completes(planter: Planter) -> None:
    def download(handle: TensorHandle, array: Array) -> None:
        handle.map(False)
        tensor = handle.get_tensor()
        np.copyto(array, tensor.info().elements(tensor.storage.mapped_bytes()))
        handle.wait()
        handle.unmap()

    _replace_copy(planter, download)

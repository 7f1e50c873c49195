"""The info and handle of one layer output."""

from dataclasses import dataclass, field

from twinfer.errors import ArgumentError, StateError
from twinfer.tensors.factory import TensorHandleFactory
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.info import TensorInfo


@dataclass
class WorkloadDataCollector:
    """Parallel lists of a workload's handles and their infos."""

    handles: list[TensorHandle] = field(default_factory=list)
    infos: list[TensorInfo] = field(default_factory=list)

    def push(self, handle: TensorHandle, info: TensorInfo) -> None:
        _require_match(handle, info)
        self.handles.append(handle)
        self.infos.append(info)


class OutputHandler:
    def __init__(self) -> None:
        self._info: TensorInfo | None = None
        self._handle: TensorHandle | None = None

    def set_tensor_info(self, info: TensorInfo) -> None:
        self._info = info.copy()

    def is_tensor_info_set(self) -> bool:
        return self._info is not None

    def get_tensor_info(self) -> TensorInfo:
        if self._info is None:
            raise StateError("the output has no tensor info: call set_tensor_info() first")
        return self._info

    def create_tensor_handles(
        self, factory: TensorHandleFactory, is_memory_managed: bool = True
    ) -> None:
        self._handle = factory.create_tensor_handle(self.get_tensor_info(), is_memory_managed)

    def get_data(self) -> TensorHandle | None:
        return self._handle

    def set_data(self, handle: TensorHandle | None) -> None:
        if handle is not None and self._info is not None:
            _require_match(handle, self._info)
        self._handle = handle

    def collect_workload_outputs(self, collector: WorkloadDataCollector) -> None:
        info = self.get_tensor_info()
        if self._handle is None:
            raise StateError("the output has no handle: call create_tensor_handles() first")
        collector.push(self._handle, info)


def _require_match(handle: TensorHandle, info: TensorInfo) -> None:
    if (handle.get_shape(), handle.get_data_type()) != (info.shape, info.data_type):
        raise ArgumentError(f"{handle} does not match {info}")

"""Tells cheaply whether launches that were bound earlier may still be queued."""

import operator
from collections.abc import Iterable

from twinfer_accel.devices.device import Device
from twinfer_accel.memory.storage import OpenCLStorage, buffer_of

_version = operator.attrgetter("version")


class Watch:
    """Over the storages of some tensors. It keeps no buffer alive."""

    def __init__(self, device: Device, storages: Iterable[OpenCLStorage]) -> None:
        self.storages = list(dict.fromkeys(storages))
        self._device, self._epoch = device, object()
        self._versions = list(map(_version, self.storages))
        tenants = {storage.memory.buffer: storage for storage in self.storages if storage.memory}
        self._one_in_each_buffer = list(tenants.values())

    def holds(self) -> bool:
        """Whether each tensor still has the bytes that it had, and no buffer is mapped."""
        epoch = self._device.epoch
        if epoch is self._epoch:
            return True
        if list(map(_version, self.storages)) != self._versions:
            return False
        for storage in self._one_in_each_buffer:
            if not (storage.memory and buffer_of(storage.memory).is_ready):
                return False
        self._epoch = epoch
        return True

"""A device's limit on the size of one allocation."""

from twinfer.errors import DeviceError
from twinfer_accel.devices.device import Device


def require_allocatable(device: Device, size: int, contents: str) -> None:
    if size > device.max_allocation:
        raise DeviceError(
            f"{size} bytes of {contents} exceed the largest buffer of {device.entry.name}, "
            f"{device.max_allocation} bytes"
        )

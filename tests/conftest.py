"""Fixtures that run a test on each twin and each device.

TWINFER_TEST_DEVICES names the OpenCL devices to test, separated by commas.
"""

import os
from collections.abc import Callable

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    # OpenBLAS reads this when NumPy is first imported; workers would otherwise fight for cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Many tests patch the compiler, so none may meet a model that another has compiled.
os.environ.setdefault("TWINFER_MODEL_CACHE_MB", "0")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Many tests import ONNX Runtime themselves.

import twinfer

_LISTED = os.environ.get("TWINFER_TEST_DEVICES") or "cpu,emulated"
DEVICES = [name.strip() for name in _LISTED.split(",") if name.strip()]


@pytest.fixture(params=DEVICES)
def device(request: pytest.FixtureRequest) -> str:
    """The name of each OpenCL device under test."""
    return request.param


@pytest.fixture(params=["reference", *DEVICES])
def backend(request: pytest.FixtureRequest) -> twinfer.Backend:
    """A fresh backend: the reference, then OpenCL on each device under test."""
    if request.param == "reference":
        return twinfer.backend("reference")
    return twinfer.backend("opencl", device=request.param)


@pytest.fixture
def require_device() -> Callable[[str], str]:
    """Returns the device name that it is given, or skips if that device is not under test."""

    def require(name: str) -> str:
        if name not in DEVICES:
            pytest.skip(f"needs the device '{name}', which TWINFER_TEST_DEVICES does not list")
        return name

    return require


@pytest.fixture
def main_device() -> str:
    """The first device under test, for work that is too long to repeat on each."""
    return DEVICES[0]


@pytest.fixture
def gpu_device(main_device):
    """The main device, or the emulated GPU in place of a CPU."""
    return "emulated" if main_device == "cpu" else main_device

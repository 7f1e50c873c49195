"""Device buffers."""

import numpy as np
import pytest

import twinfer
from support.handles import NEGATE, bind_kernel, created, ramp


@pytest.mark.parametrize("skew", [0, 1])
def test_the_cpu_device_imports_without_a_copy(require_device, skew):
    backend = twinfer.backend("opencl", require_device("cpu"))
    x, y = (np.zeros(6 + skew, np.float32)[skew:] for _ in range(2))
    source, target = created(backend), created(backend)
    source.import_memory(x)
    target.import_memory(y)
    launch, _, stream = bind_kernel(NEGATE, [source], target)
    x[:] = ramp(6)
    launch()
    stream.finish()
    assert y.tolist() == [-1, -2, -3, -4, -5, -6]
    assert np.shares_memory(target.map(), y)


def test_a_buffer_too_large_for_the_backend_is_a_device_error(backend):
    with pytest.raises(twinfer.DeviceError):
        backend.create_buffer(2**62)

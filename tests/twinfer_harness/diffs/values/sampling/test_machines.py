import ml_dtypes
import numpy as np
import pytest

from twinfer_harness.diffs.values.sampling.deviations import ROUNDING_RMS
from twinfer_harness.diffs.values.sampling.machines import Machine, holds, nearest
from twinfer_harness.results.arithmetic import BRAIN_FLOAT, FORMATS, HALF

VALUES = np.exp(np.random.default_rng(0).uniform(-20, 10, 20_000)).astype(np.float32)


@pytest.mark.parametrize(("format_", "dtype"), [(HALF, "f2"), (BRAIN_FLOAT, ml_dtypes.bfloat16)])
def test_nearest_rounds_as_the_type_does(format_, dtype):
    ties = 1 + np.arange(8, dtype=np.float32) * np.float32(format_.unit)
    x = np.concatenate([VALUES, -VALUES, ties, np.float32([0, np.inf, np.nan])])
    np.testing.assert_array_equal(nearest(x, format_), x.astype(dtype).astype(np.float32))
    assert holds(format_, nearest(x, format_))
    assert not holds(format_, np.append(nearest(x, format_), np.float32(0.1)))


@pytest.mark.parametrize("format_", FORMATS.values())
def test_machines_round_as_coarsely_as_the_format_but_not_alike(format_):
    x = VALUES[VALUES > 1e-3].astype(float) / 3
    errors = [Machine.numbered(number).rounded(x, format_).value / x - 1 for number in range(6)]
    np.testing.assert_allclose(np.std(errors, axis=1), ROUNDING_RMS * format_.unit, rtol=0.05)
    assert np.abs(np.corrcoef(errors) - np.eye(6)).max() < 0.1


def test_noise_depends_on_the_value_alone():
    noise = Machine.numbered(0).noise(np.tile(VALUES, (2, 1)))
    np.testing.assert_array_equal(*noise)
    assert abs(noise.mean()) < 0.03
    assert abs(noise.std() - 1) < 0.03

import ml_dtypes
import pytest

from twinfer.errors import ArgumentError
from twinfer_harness.results.arithmetic import ARITHMETICS, FORMATS, arithmetic_named


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_format_has_the_limits_of_its_type(dtype):
    format_, limits = FORMATS[dtype], ml_dtypes.finfo(dtype)
    assert format_.unit == float(limits.eps) / 2
    assert float(limits.max) < format_.overflow < float(limits.max) * (1 + format_.unit)
    assert format_.floor == float(limits.smallest_subnormal) / 2


@pytest.mark.parametrize(
    "method", ["", "+winograd", "+winograd2", "+fast-tanh", "+winograd+fast-tanh"]
)
@pytest.mark.parametrize("precision", ARITHMETICS)
def test_an_arithmetic_gives_back_its_name(precision, method):
    assert arithmetic_named(precision + method).name == precision + method


@pytest.mark.parametrize(
    "name", ["fp16", "float16+", "winograd", "", "+fast-tanh", "tf32+fast-tanh2"]
)
def test_an_unknown_name_gets_the_choices(name):
    with pytest.raises(ArgumentError, match="float16-sums, bfloat16"):
        arithmetic_named(name)

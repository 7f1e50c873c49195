"""The three diffs as an assertion."""

import twinfer
from twinfer_harness.diffs.check import check
from twinfer_harness.inputs.sketch import Sketch
from twinfer_harness.verdict import Verdict

__all__ = ["Sketch", "assert_agrees"]


def assert_agrees(network, device, inputs=None, **settings):
    backend = twinfer.backend("opencl", device) if isinstance(device, str) else device
    result = check(network, backend, inputs, **settings)
    assert result.verdict is Verdict.AGREE, (result.findings[:3], str(network))
    assert result.judgements
    return result

"""`make endurance`: how the time to load, plan and check grows from 1,000 nodes to 10,000.

The times are processor time in this process, so no start-up flatters the ratio.
"""

import time
from functools import partial

import pytest

import twinfer
from support.long_graphs import TIMED
from twinfer_harness.diffs.check import check
from twinfer_harness.reports.report import as_lines
from twinfer_harness.verdict import Verdict


@pytest.mark.section("scaling")
@pytest.mark.parametrize("graph", TIMED)
def test_scaling(graph, bench, tmp_path):
    backend = twinfer.backend("opencl", device="cpu")
    for count in 100, 1_000, 10_000:
        (tmp_path / f"{count}.onnx").write_bytes(graph(count).SerializeToString())

    def seconds(count):
        start = time.process_time()
        result = check(twinfer.read_model(tmp_path / f"{count}.onnx"), backend)
        as_lines(result, graph.__name__, "twinfer check")
        assert result.verdict is Verdict.AGREE
        return time.process_time() - start

    seconds(100)
    long, short = bench.alternate(partial(seconds, 10_000), partial(seconds, 1_000), rounds=1)
    bench.row(graph.__name__.replace("_", " "), "ms", long, short, long / short)

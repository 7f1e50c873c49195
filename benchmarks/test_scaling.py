"""`make bench`: how the time to load, plan and check grows from 1,000 nodes to 10,000.

The times are the process's own, without start-up and with the kernels compiled already.
"""

import time

import pytest

import twinfer
from support.long_graphs import GRAPHS
from twinfer_harness.check import check
from twinfer_harness.report import as_lines
from twinfer_harness.verdict import Verdict


@pytest.mark.benchmark(group="check of 10,000 nodes", timer=time.process_time)
@pytest.mark.parametrize("graph", GRAPHS)
def test_scaling(graph, benchmark, tmp_path, capsys):
    backend = twinfer.backend("opencl", device="cpu")
    paths = {count: tmp_path / f"{count}.onnx" for count in (1_000, 10_000)}
    for count, path in paths.items():
        path.write_bytes(graph(count).SerializeToString())

    def seconds(count):
        start = time.process_time()
        result = check(twinfer.read_model(paths[count]), backend)
        as_lines(result, paths[count].name, "twinfer check")
        assert result.verdict is Verdict.AGREE
        return time.process_time() - start

    short = min(seconds(1_000) for _ in range(2))
    long = benchmark.pedantic(seconds, [10_000])
    benchmark.extra_info["ratio"] = long / short
    with capsys.disabled():
        print(f"\n{graph.__name__}: {short:.2f} s, then {long:.1f} s: {long / short:.1f}×")

"""The one method of `make bench`, and its table of targets.

Both sides of a ratio run in processes of their own, in alternating rounds. pytest-benchmark drives
the rounds and keeps our times, so its options to save and compare runs work on them.
"""

import statistics
from collections import defaultdict

import pytest
from rich.console import Console
from rich.table import Table

import twinfer
from twinfer_harness.bench.entrants import available_threads

TARGETS = {
    "float": ("Float models, speed over the fastest peer", "≥ 1.8, none < 1.15"),
    "quantized": ("Quantised models, speed over the fastest peer", "≥ 1.8"),
    "tiny": ("MLPerf Tiny models, speed over the fastest peer", "≥ 0.3"),
    "dynamic": ("Dynamic quantisation, speed over the fastest peer", "≥ 1.3"),
    "qdq": ("ONNX models in QDQ form, speed over the fastest peer", "≥ 1.3"),
    "whole": ("Loops and sizes that depend on data, speed over ONNX Runtime", "≥ 1.0"),
    "language": ("Language models, speed over ONNX Runtime", "≥ 1.0"),
    "bytes": ("4-bit weights with activations in bytes", "≥ 1.1"),
    "warm": ("New process, warm cache, speed over ONNX Runtime", "≥ 0.7"),
    "cold": ("New process, cold cache, speed over tinygrad", "≥ 2"),
    "batch": ("Batch 10 over batch 1", "≤ 11"),
    "memory": ("Peak memory over ONNX Runtime's", "≤ 1.0"),
    "shapes": ("Twelve shapes in turn, over each alone", "≤ 1.2"),
    "weights": ("Memory added, over the weights", "< 1"),
    "endurance": ("Resident memory, after over before", "flat"),
    "check": ("twinfer check", ""),
    "scaling": ("Check of 10,000 nodes over one of 1,000", "≤ 15"),
}
_AVERAGED = ("float", "quantized", "tiny")
_FLAGS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni")
_ROWS = defaultdict(list)


class Clock:
    """Advances by the seconds that other processes have measured."""

    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds


_CLOCK = Clock()


class Bench:
    """Measures for one section of the table."""

    def __init__(self, benchmark, section):
        self._benchmark, self._rows = benchmark, _ROWS[section]

    def alternate(self, ours, other=lambda: 0.0, rounds=3):
        """The medians, in milliseconds, of the seconds that the two functions return."""
        own, others = [], []

        def one_round():
            others.append(other())
            own.append(ours())
            _CLOCK.seconds += own[-1]

        self._benchmark.pedantic(one_round, rounds=rounds)
        return statistics.median(own) * 1e3, statistics.median(others) * 1e3

    def row(self, name, unit, ours, other=None, ratio=None):
        self._benchmark.extra_info[f"{name}, {unit}"] = {"ours": ours, "other": other}
        figures = (f"{_rounded(x)} {unit}" if x else "" for x in (ours, other))
        self._rows.append((name, *figures, ratio))

    def missing(self, what):
        self._rows.append((f"not measured: {what}", "", "", None))
        pytest.skip(what)


def _rounded(figure):
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:#.3g}"


def pytest_collection_modifyitems(items):
    for item in items:
        if marker := item.get_closest_marker("section"):
            item.add_marker(pytest.mark.benchmark(group=TARGETS[marker.args[0]][0], timer=_CLOCK))


def pytest_configure(config):
    config.addinivalue_line("markers", "section(name): a benchmark's place in the table")


@pytest.fixture
def bench(request, benchmark):
    return Bench(benchmark, request.node.get_closest_marker("section").args[0])


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    if not _ROWS:
        return
    table = Table("Work", "Ours", "Other", "Ratio", "Target", box=None)
    for column in table.columns[1:4]:
        column.justify = "right"
    for section, (title, target) in TARGETS.items():
        rows, mean = _ROWS[section], ""
        ratios = [ratio for *_, ratio in rows if ratio]
        if section in _AVERAGED and ratios:
            title += f", geometric mean of {len(ratios)}"
            mean = f"{statistics.geometric_mean(ratios):.2f}×"
        table.add_row(title if rows else f"{title}: not measured", "", "", mean, target)
        for name, ours, other, ratio in rows:
            table.add_row(f"  {name}", ours, other, f"{ratio:.2f}×" if ratio else "")
    console = Console(width=120, color_system=None, markup=False)
    with console.capture() as text:
        backend = twinfer.backend("opencl", "cpu")
        flags = ", ".join(flag for flag in _FLAGS if flag in backend.device.target.features)
        console.print(f"{backend.device_name}; {available_threads()} threads; {flags}", table)
    terminalreporter.section("targets")
    terminalreporter.line(text.get())

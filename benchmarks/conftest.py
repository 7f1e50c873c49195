"""Adds speed-ups and peak memory to pytest-benchmark's tables."""

import statistics


def pytest_terminal_summary(terminalreporter, config):
    runs = [run for run in config._benchmarksession.benchmarks if run]
    for run in runs:
        if peak := run.extra_info.get("peak_mib"):
            terminalreporter.line(f"{run.name}: its larger process peaks at {peak} MiB")
    medians = {(run.group, run.name): run.stats.median for run in runs}
    for other in "reference", "peer":
        models = [
            model for model, name in medians if name == other and (model, "opencl") in medians
        ]
        if models:
            ratios = [medians[model, other] / medians[model, "opencl"] for model in models]
            mean = statistics.geometric_mean(ratios)
            terminalreporter.line(
                f"Speed over the {other}, geometric mean of {len(models)}: {mean:.2f}×"
            )

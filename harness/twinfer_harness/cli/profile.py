"""`twinfer bench --profile`."""

from collections.abc import Mapping

from twinfer.api.compiled import CompiledModel
from twinfer.backends.base import Backend
from twinfer.errors import ArgumentError
from twinfer.graph.types import Array
from twinfer_accel.backend import OpenCLBackend
from twinfer_accel.tuning.peaks import Peaks, measure_peaks
from twinfer_harness.bench.profile import Line, profile
from twinfer_harness.cli.terminal import progress, say, table

_HEADER = ("µs", "share", "GFLOP/s", "of peak", "GB/s", "of peak", "runs", "tensor")


def show_profile(
    name: str, backend: Backend, model: CompiledModel, inputs: Mapping[str, Array]
) -> None:
    if not isinstance(backend, OpenCLBackend):
        raise ArgumentError(f"--profile times OpenCL kernels, and {backend.name!r} has none")
    with progress(f"Profiling {name}"):
        lines, peaks = profile(backend.device, model, inputs), measure_peaks(backend.device)
    total = sum(line.seconds for line in lines)
    say(f"{name}, {backend}: {len(lines)} kernels in {total * 1e3:.3f} ms", "bold")
    cores = peaks.tensor_core_flops
    on_cores = f" ({cores / 1e9:,.0f} on tensor cores, marked *)" if cores else ""
    say(
        f"Measured peaks: {peaks.flops / 1e9:,.0f} GFLOP/s{on_cores}, {peaks.bytes / 1e9:,.1f} GB/s"
    )
    table(_HEADER, (_cells(line, total, peaks) for line in lines), range(6))


def _cells(line: Line, total: float, peaks: Peaks) -> list[str]:
    seconds = max(line.seconds, 1e-9)
    flops, bytes_ = line.operations / seconds, line.bytes / seconds
    peak, mark = peaks.flops, ""
    if line.on_tensor_cores and peaks.tensor_core_flops:
        peak, mark = peaks.tensor_core_flops, "*"
    return [
        f"{seconds * 1e6:,.1f}",
        f"{seconds / max(total, seconds):.1%}",
        f"{flops / 1e9:,.1f}",
        f"{mark}{flops / peak:.0%}",
        f"{bytes_ / 1e9:,.1f}",
        f"{bytes_ / peaks.bytes:.0%}",
        line.label,
        line.tensor,
    ]

"""`twinfer bench`."""

import enum
import statistics
from typing import Annotated

import typer

import twinfer
from twinfer_harness.bench.entrants import Setup, available_threads, peer_of
from twinfer_harness.bench.race import race
from twinfer_harness.cli import options, runtime_options
from twinfer_harness.cli.terminal import progress, say, table
from twinfer_harness.diffs.check import distance
from twinfer_harness.runtimes.registry import runtime_named

_HEADER = ("model", "ms", "reference ms", "speed-up", "peer ms", "speed-up", "drift", "peer")
_TITLES: dict[str | None, str] = {
    "onnxruntime": "ONNX Runtime",
    "litert": "XNNPACK",
    "openvino": "OpenVINO",
}


class Peer(enum.StrEnum):
    ONNXRUNTIME = "onnxruntime"
    LITERT = "litert"
    OPENVINO = "openvino"


def bench(
    models: options.ModelsArgument,
    backend: options.BackendOption = None,
    device: options.DeviceOption = None,
    shape: options.ShapeOption = None,
    signature: options.SignatureOption = None,
    input_file: options.InputOption = None,
    image: options.ImageOption = None,
    seed: options.SeedOption = 0,
    precision: options.PrecisionOption = options.Precision.FLOAT32,
    peer: Annotated[
        Peer | None, typer.Option(help="The runtime to race.", show_default="the format's own")
    ] = None,
    settings: runtime_options.SettingsOption = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="For every runtime.", show_default="all cores")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Alternating rounds.")] = 5,
    profile: Annotated[
        bool,
        typer.Option("--profile", help="Time each kernel instead, against the device's peaks."),
    ] = False,
) -> None:
    """Time a backend beside the reference and the installed peer, NumPy in and NumPy out."""
    backends = options.backend_names(backend)
    tested = backends[0]
    if profile:
        from twinfer_harness.cli.profile import show_profile

        twins = [twinfer.backend(name, device, threads) for name in backends]
        for model in models:
            network, inputs = options.model_and_inputs(
                model, shape, input_file, seed, image, signature
            )
            loaded = twinfer.load(network, twins, precision=precision)
            show_profile(model, twins[0], loaded.compiled, inputs)
        return
    threads = threads or available_threads()
    peer_options = runtime_options.parse_settings(settings)
    if peer:
        runtime_named(peer).require_installed()
    rows, speedups = [], []
    for model in models:
        with progress(f"Timing {model}") as update:
            network, inputs = options.model_and_inputs(
                model, shape, input_file, seed, image, signature
            )
            twin, rival = twinfer.backend(tested, device), peer.value if peer else peer_of(model)
            shapes = {name: network.types[name].shape for name in network.inputs}
            setup = Setup(
                model, shapes, threads, device, precision, backends[1:], signature, peer_options
            )
            runtimes = [name for name in dict.fromkeys((tested, "reference", rival)) if name]
            timings = race(runtimes, setup, inputs, rounds, update)
        ours, reference = timings[tested], timings["reference"]
        cells = [model, _ms(ours.seconds)]
        for other in reference, timings.get(rival or ""):
            ratio = other and other.seconds / ours.seconds
            cells += [_ms(other.seconds), f"{ratio:.2f}×"] if other else ["-", "-"]
        drift = max(map(distance, ours.outputs, reference.outputs))
        rows.append([*cells, f"{drift:.0e}", _TITLES.get(rival, "not installed")])
        speedups += [timings[rival].seconds / ours.seconds] if rival else []
    subject = ", then ".join([str(twin), *backends[1:]])
    say(f"{subject}, {threads} threads; medians of {rounds} alternating rounds", "bold")
    table(_HEADER, rows, range(1, 7))
    if len(speedups) > 1:
        say(f"Speed-up over the peers, geometric mean: {statistics.geometric_mean(speedups):.2f}×")


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.{max(0, 3 - len(str(int(seconds * 1e3)).lstrip('0')))}f}"

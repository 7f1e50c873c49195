"""What `bench` times: a backend, or another runtime as its peer."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import threadpoolctl

import twinfer
from twinfer.graph.types import Array, Shape
from twinfer.importers.sources import is_tflite
from twinfer_harness.runtimes.base import ONNX, TFLITE
from twinfer_harness.runtimes.case import Case
from twinfer_harness.runtimes.files import open_file
from twinfer_harness.runtimes.registry import home_runtime, is_runtime, runtime_named


@dataclass(frozen=True)
class Setup:
    model: str
    shapes: Mapping[str, Shape]
    threads: int
    device: str | None = None
    precision: str = "float32"
    other_backends: Sequence[str] = ()
    """Where the layers run that a partial backend refuses."""
    signature: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    """Of the peer."""


def peer_of(model: str) -> str | None:
    """The runtime that a model's format comes with, if it is installed."""
    home = home_runtime(TFLITE if is_tflite(model) else ONNX)
    return home.name if home.is_installed else None


def available_threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def create_runner(
    name: str, setup: Setup, inputs: Mapping[str, Array]
) -> Callable[[Mapping[str, Array]], Sequence[Array]]:
    """Load the model in a peer or a backend, in a new process: PoCL counts its threads once."""
    if is_runtime(name):
        peer = runtime_named(name, {"threads": str(setup.threads), **setup.options})
        case = Case(open_file(setup.model, setup.signature), inputs)
        with case.request(peer) as request:
            return peer.load(request).run
    os.environ["POCL_MAX_PTHREAD_COUNT"] = str(setup.threads)
    threadpoolctl.threadpool_limits(setup.threads)
    precision = "float32" if name == "reference" else setup.precision
    backends = [name, *setup.other_backends]
    model = twinfer.load(
        setup.model, backends, setup.device, setup.shapes, precision, signature=setup.signature
    )
    return lambda inputs: list(model.run(inputs).values())

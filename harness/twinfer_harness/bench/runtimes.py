"""Each runtime as a function from NumPy inputs to NumPy outputs."""

import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import threadpoolctl

import twinfer
from twinfer.graph.types import Array, Shape

Runner: TypeAlias = Callable[[Mapping[str, Array]], list[Array]]
"""Gives the outputs in the file's order."""

XNNPACK, ONNX_RUNTIME = "XNNPACK", "ONNX Runtime"
_MODULES = {XNNPACK: "ai_edge_litert", ONNX_RUNTIME: "onnxruntime"}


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


def peer_of(model: str) -> str | None:
    """The engine that a model's format comes with, if it is installed."""
    peer = ONNX_RUNTIME
    if not model.startswith("zoo:"):
        with Path(model).open("rb") as stream:
            peer = XNNPACK if stream.read(8)[4:] == b"TFL3" else ONNX_RUNTIME
    return peer if importlib.util.find_spec(_MODULES[peer]) else None


def available_threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def create_runner(runtime: str, setup: Setup) -> Runner:
    """Load the model in a peer or a backend, in a new process: PoCL counts its threads once."""
    if runtime == XNNPACK:
        return _xnnpack(setup)
    if runtime == ONNX_RUNTIME:
        return _onnx_runtime(setup)
    os.environ["POCL_MAX_PTHREAD_COUNT"] = str(setup.threads)
    threadpoolctl.threadpool_limits(setup.threads)
    precision = "float32" if runtime == "reference" else setup.precision
    backends = [runtime, *setup.other_backends]
    source, signature = setup.model, setup.signature
    model = twinfer.load(
        source, backends, setup.device, setup.shapes, precision, signature=signature
    )
    return lambda inputs: list(model.run(inputs).values())


def _xnnpack(setup: Setup) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(setup.model, num_threads=setup.threads)
    if len(interpreter.get_signature_list()) > 1:
        key = twinfer.read_model(setup.model, setup.shapes, signature=setup.signature).signature
        call = interpreter.get_signature_runner(key.key)
        return lambda inputs: list(
            call(**{alias: inputs[name] for alias, name in key.input_aliases.items()}).values()
        )
    sources = interpreter.get_input_details()
    for source, shape in zip(sources, setup.shapes.values()):
        if tuple(source["shape"]) != shape:
            interpreter.resize_tensor_input(source["index"], shape)
    interpreter.allocate_tensors()
    results = [result["index"] for result in interpreter.get_output_details()]

    def run(inputs: Mapping[str, Array]) -> list[Array]:
        for source, name in zip(sources, setup.shapes):
            interpreter.set_tensor(source["index"], inputs[name])
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in results]

    return run


def _onnx_runtime(setup: Setup) -> Runner:
    import onnxruntime

    from twinfer.importers import zoo

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = setup.threads, 3
    source: str | bytes = setup.model
    if setup.model.startswith("zoo:"):
        source = zoo.generate(setup.model.removeprefix("zoo:")).SerializeToString()
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return lambda inputs: list(session.run(None, inputs))

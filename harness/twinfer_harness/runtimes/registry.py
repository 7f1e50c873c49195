"""Finds a runtime by its name."""

from collections.abc import Mapping
from importlib.metadata import entry_points

from twinfer.errors import ArgumentError
from twinfer_harness.runtimes.adapters.command import Command
from twinfer_harness.runtimes.adapters.function import Function
from twinfer_harness.runtimes.adapters.litert import LiteRt
from twinfer_harness.runtimes.adapters.onnx_runtime import OnnxRuntime
from twinfer_harness.runtimes.adapters.open_vino import OpenVino
from twinfer_harness.runtimes.base import ONNX, TFLITE, Runtime

_GROUP = "twinfer.runtimes"
_BUILT_IN: dict[str, type[Runtime]] = {
    "onnxruntime": OnnxRuntime,
    "litert": LiteRt,
    "openvino": OpenVino,
    "command": Command,
}
_HOMES = {ONNX: "onnxruntime", TFLITE: "litert"}


def runtime_names() -> list[str]:
    return [*_BUILT_IN, *sorted(entry_points(group=_GROUP).names)]


def is_runtime(name: str) -> bool:
    """A name with a colon is a Python function's."""
    return ":" in name or name in runtime_names()


def runtime_named(
    name: str, options: Mapping[str, str] | None = None, device: str | None = None
) -> Runtime:
    settings = name, dict(options or {}), device
    if name in _BUILT_IN:
        return _BUILT_IN[name](*settings)
    if ":" in name:
        return Function(*settings, target=name)
    for entry in entry_points(group=_GROUP, name=name):
        found = entry.load()
        if isinstance(found, type) and issubclass(found, Runtime):
            return found(*settings)
        return Function(*settings, target=entry.value)
    raise ArgumentError(f"there is no runtime called {name!r}; try {', '.join(runtime_names())}")


def home_runtime(suffix: str) -> Runtime:
    """The runtime that a format comes with."""
    return runtime_named(_HOMES[suffix])

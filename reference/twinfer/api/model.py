"""`load`, and the model that it returns."""

import contextlib
import copy
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from twinfer.api.arrays import as_array, shape_advice
from twinfer.api.compiled import CompiledModel, out_of_memory
from twinfer.api.resident import ResidentRun
from twinfer.backends import registry
from twinfer.backends.base import Backend
from twinfer.compiler.options import options_for
from twinfer.errors import ArgumentError, BindingError, ModelError
from twinfer.garbage import collection_paused
from twinfer.graph.network import Network
from twinfer.graph.types import Array, Shape
from twinfer.importers import Limits, ModelSource, read_model
from twinfer.importers.shapes import OpenDimensionError, Shapes
from twinfer.importers.sources import is_zoo_name
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.info import TensorInfo

_KEPT_SHAPES = 4
_KEPT_BYTES = 2**24
"""Larger weights, as imported, are read again if they are asked for."""


class Model:
    """Made by `load`. Unless that was given `shapes`, it follows the shapes that it is run on."""

    def __init__(
        self,
        source: ModelSource,
        shapes: Shapes | None,
        backends: Sequence[str | Backend],
        device: str | int | None,
        precision: str,
        threads: int | None = None,
        limits: Limits | None = None,
    ) -> None:
        _require_backends(backends, threads)
        if not isinstance(shapes, Mapping | None):
            raise ArgumentError(
                f"shapes are a dictionary from input names to shapes, not {shapes!r}"
            )
        if not isinstance(limits, Limits | None):
            raise ArgumentError(f"limits are a twinfer.Limits, not {limits!r}")
        stamp = _stamp(source)
        self._recent: dict[frozenset[tuple[str, Shape]], CompiledModel] = {}
        self._compiling = threading.Lock()
        self._latest: CompiledModel | OpenDimensionError
        networks = []
        try:
            networks.append(read_model(source, shapes, limits=limits))
        except OpenDimensionError as error:
            if shapes:
                raise
            self._latest = error
            # Missing operators are refused now. Any other fault may come from the trial shapes.
            with contextlib.suppress(ModelError, ArgumentError):
                read_model(source, error.trial_shapes, limits=limits)
        self._is_fixed = bool(shapes) or isinstance(source, Network)
        is_named = isinstance(source, str | os.PathLike)
        self._origin = _Origin(source, stamp, limits) if is_named or not self._is_fixed else None
        self._backends = [
            registry.backend(b, device, threads) if isinstance(b, str) else b for b in backends
        ]
        self._options = options_for(self._backends, precision)
        if networks:
            self._compile(networks)

    @property
    def compiled(self) -> CompiledModel:
        """The model at the shapes last used."""
        if isinstance(self._latest, OpenDimensionError):
            raise ArgumentError(f"{self._latest}, or run the model first")
        return self._latest

    @property
    def inputs(self) -> dict[str, TensorInfo]:
        return self.compiled.inputs

    @property
    def outputs(self) -> dict[str, TensorInfo]:
        return self.compiled.outputs

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, as new arrays. Any number of threads may call this at once."""
        latest = self._latest
        if isinstance(latest, CompiledModel) and (self._is_fixed or latest.takes(inputs)):
            return latest.run(inputs)
        if not isinstance(inputs, Mapping):
            raise BindingError("inputs are a dictionary of arrays under the model's names")
        shapes = {name: as_array(name, array).shape for name, array in inputs.items()}
        key = frozenset(shapes.items())
        with self._compiling:
            if key in self._recent:
                self._latest = self._recent[key] = self._recent.pop(key)
            elif self._origin and not self._is_fixed:
                try:
                    self._compile([self._read(self._origin, shapes)])
                except MemoryError as error:
                    raise out_of_memory("loading the model for new shapes", error) from None
            compiled = self.compiled
        return compiled.run(inputs)

    def on_device(self, inputs: Mapping[str, TensorHandle] | None = None) -> ResidentRun:
        """A run, at the shapes last used, whose inputs and outputs stay on the device."""
        return self.compiled.on_device(inputs)

    def _read(self, origin: "_Origin", shapes: Shapes) -> Network:
        try:
            return origin.read(shapes)
        except ArgumentError as error:
            latest = self._latest
            known: Mapping[str, Sequence[int]] = (
                latest.trial_shapes
                if isinstance(latest, OpenDimensionError)
                else {name: info.shape for name, info in latest.inputs.items()}
            )
            advice = (shape_advice(tuple(shapes[x]), tuple(known[x])) for x in known if x in shapes)
            cause = f"{error}{next(filter(None, advice), '')}"
            raise BindingError(f"the arrays do not fit the model: {cause}") from None

    def _compile(self, networks: list[Network]) -> None:
        """Takes the one network out of `networks`, so that no caller keeps its weights alive."""
        shapes = {name: networks[0].types[name].shape for name in networks[0].inputs}
        key, origin = frozenset(shapes.items()), self._origin
        is_large = sum(x.nbytes for x in networks[0].constants.values()) > _KEPT_BYTES

        def read() -> Network:
            if origin and is_large:
                return networks.pop() if networks else origin.read(shapes)
            return networks[0]

        if key not in self._recent:
            self._recent[key] = CompiledModel(read, self._backends, self._options)
        self._latest = self._recent[key]
        if len(self._recent) > _KEPT_SHAPES:
            del self._recent[next(iter(self._recent))]


def _require_backends(backends: Sequence[str | Backend], threads: int | None) -> None:
    if not backends:
        raise ArgumentError("the list of backends is empty")
    for backend in backends:
        if not isinstance(backend, str | Backend):
            raise ArgumentError(f"a backend is a name or a Backend, not {backend!r}")
        if threads is not None and isinstance(backend, Backend):
            raise ArgumentError("give threads to twinfer.backend(), which made this backend")


class _Origin:
    """Where a model can be read again."""

    def __init__(
        self, source: ModelSource, stamp: tuple[int, int] | None, limits: Limits | None
    ) -> None:
        self._source, self._stamp, self._limits = _pinned(source), stamp, limits

    def read(self, shapes: Shapes) -> Network:
        source = self._source
        if _stamp(source) != self._stamp:
            raise ModelError(f"{source} has changed or gone since it was loaded, so load it again")
        return read_model(source, shapes, limits=self._limits)


def _pinned(source: ModelSource) -> ModelSource:
    """The same model, whatever the caller then does to the working directory or to a proto."""
    if not isinstance(source, str | os.PathLike):
        return copy.deepcopy(source)
    return source if is_zoo_name(source) else Path(source).absolute()


def _stamp(source: ModelSource) -> tuple[int, int] | None:
    """A file is read again for each new shape, so it must still be the same file."""
    if isinstance(source, str | os.PathLike):
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(source)
            return status.st_size, status.st_mtime_ns
    return None


def load(
    source: ModelSource,
    backend: str | Backend | Sequence[str | Backend] = "opencl",
    device: str | int | None = None,
    shapes: Shapes | None = None,
    precision: str = "float32",
    threads: int | None = None,
    limits: Limits | None = None,
) -> Model:
    """Load a `.tflite` or `.onnx` file, `zoo:NAME`, an ONNX model or a network.

    `shapes` fixes the open input dimensions. With a list of backends, each layer runs on the
    first that supports it. `precision="float16"` stores a float32 model's tensors as half.
    `threads` limits the threads that one run takes on a CPU device, and `limits` the models that
    are accepted.
    """
    backends = (
        backend if isinstance(backend, Sequence) and not isinstance(backend, str) else [backend]
    )
    try:
        with collection_paused():
            return Model(source, shapes, backends, device, precision, threads, limits)
    except MemoryError as error:
        raise out_of_memory("loading the model", error) from None

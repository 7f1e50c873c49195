"""`load`, and the model that it returns."""

import contextlib
import copy
import os
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeGuard

from twinfer.api.arrays import as_array, as_inputs, require_input_names, shape_advice
from twinfer.api.compiled import CompiledModel, out_of_memory
from twinfer.api.lengths.counted import Counted, CountedNetworks
from twinfer.api.lengths.padded import PaddedCall
from twinfer.api.lengths.sequence import SequenceRun
from twinfer.api.resident import ResidentRun
from twinfer.api.shapes import CompiledShapes
from twinfer.api.specialisations import Specialisations
from twinfer.api.stored.models import ModelCache, StoredModel
from twinfer.backends import registry
from twinfer.backends.base import Backend
from twinfer.compiler.assignment import OptimizedNetwork
from twinfer.compiler.options import Options, options_for
from twinfer.compiler.pipeline import optimize
from twinfer.errors import ArgumentError, BindingError, ModelError, TwinferError, UnsupportedError
from twinfer.garbage import collection_paused
from twinfer.graph.network import Network, Signature
from twinfer.graph.types import Array, Shape
from twinfer.importers import Limits, ModelSource
from twinfer.importers.arguments import NeedsInputsError
from twinfer.importers.limits import default_limits
from twinfer.importers.shapes import DeclaredShape, OpenDimensionError, Shapes, resolve_shapes
from twinfer.importers.sources import Reader, is_zoo_name, open_model
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.info import TensorInfo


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
        signature: str | None = None,
        options: Options | None = None,
    ) -> None:
        _require_backends(backends, threads)
        if not isinstance(shapes, Mapping | None):
            raise ArgumentError(
                f"shapes are a dictionary from input names to shapes, not {shapes!r}"
            )
        if not isinstance(limits, Limits | None):
            raise ArgumentError(f"limits are a twinfer.Limits, not {limits!r}")
        self._given = dict(shapes or {})
        self._is_fixed = bool(shapes) or isinstance(source, Network)
        self._compiling = threading.Lock()
        self._limits = limits or default_limits()
        self._latest: CompiledModel | PaddedCall | OpenDimensionError | NeedsInputsError
        self._specialisations: Specialisations | None = None
        """Takes over once the graph turns out to depend on what the inputs hold."""
        self._declared: Mapping[str, DeclaredShape]
        self._backends: list[Backend] = []

        def open_backends() -> None:
            self._backends = self._backends or [
                registry.backend(b, device, threads) if isinstance(b, str) else b for b in backends
            ]
            self._options = options or options_for(self._backends, precision)

        self._stored: StoredModel | None = None
        if len(backends) == 1 and _may_be_cached(source, self._given):
            # A fault of the model is reported before one of the device.
            with contextlib.suppress(TwinferError):
                open_backends()
                settings = self._backends[0], self._options, self._limits, signature
                self._stored = StoredModel.of(os.fspath(source), *settings)
        self._read: Reader | None
        """The model as it was read, kept only if other shapes may need it."""
        first, network = self._open(source, limits, signature)
        open_backends()
        self._shapes = CompiledShapes(self._stored)
        if first is None:
            return
        if restored := self._shapes.restore(first):
            self._latest = restored
        elif network is None:
            self._latest = self._compile(first)
        else:
            optimized = self._optimized(network)
            del network  # Its weights need not be in memory beside the packed ones.
            self._latest = self._shapes.add(optimized)

    @property
    def compiled(self) -> CompiledModel:
        """The model compiled for just the shapes last used."""
        latest = self._used_last()
        if self._specialisations and isinstance(latest, PaddedCall):
            return latest.model
        if isinstance(latest, CompiledModel) and not latest.is_restored:
            return latest
        shapes = {name: info.shape for name, info in latest.inputs.items()}
        with self._compiling:
            found = self._shapes.find(shapes)
            if found is None or found.is_restored:
                found = self._compile(shapes)
            if self._latest is latest and isinstance(latest, CompiledModel):
                self._latest = found
        return found

    @property
    def is_from_cache(self) -> bool:
        """Whether the shapes last used run what the cache held."""
        latest = self._latest
        model = latest.model if isinstance(latest, PaddedCall) else latest
        return isinstance(model, CompiledModel) and model.is_restored

    @property
    def input_names(self) -> list[str]:
        """Known from the load on, unlike `inputs`, which may have to wait for a run's shapes."""
        return list(self._declared)

    @property
    def inputs(self) -> dict[str, TensorInfo]:
        return self._used_last().inputs

    @property
    def outputs(self) -> dict[str, TensorInfo]:
        latest = self._used_last()
        assumed = latest.assumed_outputs if isinstance(latest, CompiledModel) else ()
        return {name: info for name, info in latest.outputs.items() if name not in assumed}

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, as new arrays. Any number of threads may call this at once."""
        latest = self._latest
        if isinstance(latest, CompiledModel) and latest.takes(inputs):
            return latest.run(inputs)
        if not isinstance(inputs, Mapping):
            raise BindingError("inputs are a dictionary of arrays under the model's names")
        return self._run(inputs)

    def sequence(self, carry: Mapping[str, str] | None = None) -> SequenceRun:
        """Runs that carry outputs into the next run's inputs, as a decoder does with its cache.

        `carry` gives the output for each such input. By default `past…` takes `present…`.
        The variables of a TFLite model are always carried.
        """
        variables = self._signature.variables
        return SequenceRun(self._run, self.padded_call, self._declared, carry, variables)

    def on_device(
        self,
        inputs: Mapping[str, TensorHandle] | None = None,
        outputs: Mapping[str, TensorHandle] | None = None,
    ) -> ResidentRun:
        """A run, at the shapes last used, whose inputs and outputs stay on the device."""
        if self._specialisations or self.compiled.optimized.signature.assumptions:
            raise UnsupportedError("the model's graph depends on its inputs, so it needs `run`")
        return self.compiled.on_device(inputs, outputs)

    def padded_call(self, shapes: Mapping[str, Shape]) -> PaddedCall | None:
        """What serves inputs of these shapes, if the model follows their lengths."""
        if self._is_fixed or self._has_one_shape() or self._specialisations:
            return None
        with self._compiling:
            # Shapes that a network serves are the model's, and to check them again takes long.
            if call := self._shapes.find_padded(shapes):
                self._latest = call
                return call
        with contextlib.suppress(NeedsInputsError):
            found = self._ready_for(self._settled(dict(shapes)))
            return found if isinstance(found, PaddedCall) else None
        return None

    def _used_last(self) -> CompiledModel | PaddedCall:
        if self._specialisations and self._specialisations.latest:
            return self._specialisations.latest
        if isinstance(latest := self._latest, OpenDimensionError | NeedsInputsError):
            raise ArgumentError(f"{latest}, or run the model first")
        return latest

    def _run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        inputs = self._signature.unaliased(inputs)
        if self._is_fixed and self._has_one_shape():
            latest = self._latest
            assert isinstance(latest, CompiledModel)
            return latest.run(inputs)
        shapes = self._settled({name: as_array(name, x).shape for name, x in inputs.items()})
        if not self._specialisations:
            with contextlib.suppress(NeedsInputsError):
                return self._run_at(shapes, inputs)
        return self._run_specialised(inputs, shapes)

    def _ready_for(self, shapes: Mapping[str, Shape]) -> CompiledModel | PaddedCall:
        with self._compiling:
            found = self._latest = (
                self._shapes.find_padded(shapes)
                or self._shapes.find(shapes)
                or self._new_padded(shapes)
                or self._shapes.restore(shapes)
                or self._compile(shapes)
            )
        return found

    def _run_at(self, shapes: Mapping[str, Shape], inputs: Mapping[str, Any]) -> dict[str, Array]:
        found = self._ready_for(shapes)
        if isinstance(found, CompiledModel):
            return found.run(inputs)
        require_input_names(inputs, list(shapes))
        try:
            return found.run(inputs)
        except MemoryError as error:
            raise out_of_memory("running the model", error) from None

    def _run_specialised(self, inputs: Mapping[str, Any], shapes: Shapes) -> dict[str, Array]:
        assert self._read is not None
        require_input_names(inputs, list(shapes))
        arrays = {name: as_array(name, x) for name, x in inputs.items()}
        for name, x in arrays.items():
            if x.shape != shapes[name]:
                raise BindingError(
                    f"input {name!r} must be {list(shapes[name])}, not {list(x.shape)}"
                )
        with self._compiling:
            self._specialisations = self._specialisations or Specialisations(
                self._read,
                lambda network: CompiledModel(self._optimized(network)),
                CountedNetworks(self._compile_counted),
            )
        return self._specialisations.run(arrays)

    def _compile_counted(self, arrays: Mapping[str, Array]) -> Counted | None:
        from twinfer.importers.lengths.padding import read_padded

        assert self._read is not None
        shapes = {name: x.shape for name, x in arrays.items()}
        fixed = {name: DeclaredShape(shape) for name, shape in shapes.items()}
        declared = fixed if self._is_fixed else self._declared
        with collection_paused():
            inputs = partial(as_inputs, arrays)
            found = read_padded(self._read, declared, shapes, self._limits, inputs)
            return found and Counted(CompiledModel(self._optimized(found[0])), found[1])

    def _open(
        self, source: ModelSource, limits: Limits | None, signature: str | None
    ) -> tuple[dict[str, Shape] | None, Network | None]:
        """The shapes to start with, if any. Their network too, unless the cache knows the model."""
        stored = self._stored
        if stored and (header := stored.find_header(self._given)):
            self._declared, self._signature = header.declared, header.signature
            self._read = stored.read
            try:
                return resolve_shapes(self._declared, self._given, self._signature), None
            except OpenDimensionError as error:
                self._latest = error.with_traceback(None)
                return None, None
        self._read = (
            stored.parse() if stored else open_model(source, limits=limits, signature=signature)
        )
        network = self._import_first(self._read)
        first = {x: network.types[x].shape for x in network.inputs} if network else None
        is_known = network or isinstance(self._latest, OpenDimensionError)
        if stored and is_known and stored.keep_header(self._given, self._declared, self._signature):
            self._read = stored.read
            return first, network
        self._stored = None
        if network and not self._may_change_shape():
            self._read = None
        elif not isinstance(source, str | os.PathLike):
            # The caller may go on to change the proto.
            self._read = open_model(copy.deepcopy(source), limits=limits)
        return first, network

    def _import_first(self, read: Reader) -> Network | None:
        """The network, unless the shapes wait for a run. Notes what the model declares."""

        def note(declared: Mapping[str, DeclaredShape], signature: Signature) -> Shapes:
            self._declared, self._signature = declared, signature
            return self._given

        try:
            return read(note)
        except NeedsInputsError as error:
            self._latest = error.with_traceback(None)
            return None
        except OpenDimensionError as error:
            if self._given:
                raise
            self._latest = error.with_traceback(None)
            # Missing operators are refused now. Any other fault may come from the trial shapes.
            with contextlib.suppress(ModelError, ArgumentError, NeedsInputsError):
                read(error.trial_shapes)
            return None

    def _may_change_shape(self) -> bool:
        is_open = any(shape.is_open for shape in self._declared.values())
        return (is_open and not self._is_fixed) or bool(self._signature.optional_inputs)

    def _has_one_shape(self) -> bool:
        return isinstance(self._latest, CompiledModel) and not self._may_change_shape()

    def _settled(self, shapes: dict[str, Shape]) -> dict[str, Shape]:
        """The shape of every input for a run on arrays of these shapes."""
        try:
            given = self._signature.unaliased(self._given)
            return resolve_shapes(self._declared, {**shapes, **given}, self._signature)
        except ArgumentError as error:
            latest = self._latest
            known: Mapping[str, Sequence[int]] = {}
            if isinstance(latest, OpenDimensionError):
                known = latest.trial_shapes
            elif isinstance(latest, CompiledModel | PaddedCall):
                known = {name: info.shape for name, info in latest.inputs.items()}
            advice = (shape_advice(shapes[x], tuple(known[x])) for x in known if x in shapes)
            cause = f"{error}{next(filter(None, advice), '')}"
            raise BindingError(f"the arrays do not fit the model: {cause}") from None

    def _compile(self, shapes: Shapes) -> CompiledModel:
        assert self._read is not None
        try:
            return self._shapes.add(self._optimized(self._read(shapes)))
        except MemoryError as error:
            raise out_of_memory("loading the model for new shapes", error) from None

    def _new_padded(self, shapes: Mapping[str, Shape]) -> PaddedCall | None:
        """A network for every length up to a capacity, if the import can follow any length."""
        if self._is_fixed or (self._stored and self._stored.cannot_pad(shapes)):
            return None
        with collection_paused():
            if call := self._shapes.restore_padded(shapes):
                return call
        if not self._compile_padded(shapes):
            if self._stored:
                self._stored.keep_unpadded(shapes)
            return None
        # The same network from the cache has no graph, and no weights but the packed ones.
        if self._shapes.forget_if_stored():
            return self._shapes.restore_padded(shapes) or self._compile_padded(shapes)
        return self._shapes.find_padded(shapes)

    def _compile_padded(self, shapes: Mapping[str, Shape]) -> PaddedCall | None:
        # A start from the cache has no time for this import.
        from twinfer.importers.lengths.padding import read_padded

        assert self._read is not None
        try:
            with collection_paused():
                found = read_padded(self._read, self._declared, shapes, self._limits)
                if found is None:
                    return None
                optimized, padding = self._optimized(found[0]), found[1]
                del found  # Its folded weights need not be in memory beside the packed ones.
                self._shapes.add(optimized, padding)
        except MemoryError as error:
            raise out_of_memory("loading the model for new shapes", error) from None
        return self._shapes.find_padded(shapes)

    def _optimized(self, network: Network) -> OptimizedNetwork:
        optimized = optimize(network, self._backends, options=self._options)
        is_alone = self._read is None or (self._stored and not self._may_change_shape())
        return optimized if is_alone else self._shapes.share_constants(optimized)


def _may_be_cached(source: ModelSource, shapes: Shapes) -> TypeGuard[str | os.PathLike[str]]:
    are_plain = all(isinstance(shape, list | tuple) for shape in shapes.values())
    is_file = isinstance(source, str | os.PathLike) and not is_zoo_name(source)
    return is_file and are_plain and ModelCache().limit > 0


def _require_backends(backends: Sequence[str | Backend], threads: int | None) -> None:
    if not backends:
        raise ArgumentError("the list of backends is empty")
    for backend in backends:
        if not isinstance(backend, str | Backend):
            raise ArgumentError(f"a backend is a name or a Backend, not {backend!r}")
        if threads is not None and isinstance(backend, Backend):
            raise ArgumentError("give threads to twinfer.backend(), which made this backend")


def load(
    source: ModelSource,
    backend: str | Backend | Sequence[str | Backend] = "opencl",
    device: str | int | None = None,
    shapes: Shapes | None = None,
    precision: str = "float32",
    threads: int | None = None,
    limits: Limits | None = None,
    signature: str | None = None,
) -> Model:
    """Load a `.tflite` or `.onnx` file, `zoo:NAME`, an ONNX model or a network.

    `shapes` fixes the open input dimensions. With a list of backends, each layer runs on the
    first that supports it. `precision="float16"` or `"bfloat16"` stores a float32 model's tensors
    in that type, and `"tf32"` lets its products round their factors.
    `threads` limits the threads that one run takes on a CPU device, and `limits` the models that
    are accepted. `signature` chooses among those of a TFLite file.
    """
    backends = (
        backend if isinstance(backend, Sequence) and not isinstance(backend, str) else [backend]
    )
    try:
        with collection_paused():
            return Model(source, shapes, backends, device, precision, threads, limits, signature)
    except MemoryError as error:
        raise out_of_memory("loading the model", error) from None

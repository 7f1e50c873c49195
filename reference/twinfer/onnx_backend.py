"""The standard `onnx.backend` interface. This module is the backend.

    outputs = twinfer.onnx_backend.prepare(proto, backend="reference").run([array])

A prepared model is specialised for the shapes that it is given, and for the elements that a node
needs as a shape, a condition or another attribute. Data is never folded.
"""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from twinfer.api.arrays import require_input_names
from twinfer.api.compiled import CompiledModel
from twinfer.api.specialisations import Specialisations
from twinfer.backends import registry
from twinfer.backends.base import Backend
from twinfer.errors import ArgumentError, BindingError, DeviceError, ModelError, UnsupportedError
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer.importers.arguments import Arguments, UndeterminedError
from twinfer.importers.from_onnx.node import initializers
from twinfer.importers.from_onnx.reader import optional_inputs, read_onnx
from twinfer.importers.limits import default_limits

_Backends = str | Backend | Sequence[str | Backend]

_DEVICES: dict[str | int | None, str] = {
    "CPU": "cpu",
    "CPU:0": "cpu",
    "CUDA": "gpu",
    "CUDA:0": "gpu",
}
"""The standard's names for devices."""


class PreparedModel(BackendRep):
    """What `prepare` gives. Any number of threads may run it."""

    def __init__(self, proto: onnx.ModelProto, backends: Sequence[Backend]) -> None:
        if not isinstance(proto, onnx.ModelProto):
            raise ArgumentError(f"a model is an onnx.ModelProto, not {type(proto).__name__}")
        self._proto = onnx.ModelProto()
        self._proto.CopyFrom(proto)
        graph = proto.graph
        weights = initializers(graph)
        self._types = {entry.name: entry.type.tensor_type.elem_type for entry in graph.input}
        self._required = [name for name in self._types if name not in weights]
        self._optional = optional_inputs(proto)
        self._outputs = [entry.name for entry in graph.output]
        self._results = namedtupledict("Outputs", self._outputs)
        read, compile_ = (
            partial(read_onnx, self._proto, limits=default_limits()),
            partial(_compiled, backends),
        )
        self._specialisations = Specialisations(read, compile_)
        with contextlib.suppress(UndeterminedError):
            self._specialisations.recent.append(compile_(read({}, Arguments({}))))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the graph's order, a dictionary or one array.

        Inputs that have an initializer may be left out: any of them from a dictionary, or all of
        them from a list. The results can be indexed by position or by name.
        """
        results = self._specialisations.run(self._named(inputs))
        return self._results(*(results[name] for name in self._outputs))

    def specialised(self, inputs: Any) -> CompiledModel:
        """The model that `run` tries first for these inputs."""
        return self._specialisations.likeliest(self._named(inputs))

    def _named(self, inputs: Any) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, Sequence) else [inputs]
            takes_all = self._optional and len(listed) == len(self._types)
            names = list(self._types) if takes_all else self._required
            if len(listed) != len(names):
                raise BindingError(f"{len(listed)} arrays are given for the inputs {names}")
            inputs = dict(zip(names, listed))
        names = [*self._required, *(name for name in inputs if name in self._optional)]
        require_input_names(inputs, names)
        arrays = {name: np.asarray(inputs[name]) for name in names}
        for name, x in arrays.items():
            _require_type(name, x, self._types[name])
        return arrays


def prepare(
    model: onnx.ModelProto,
    device: str | int | None = None,
    *,
    backend: _Backends = "opencl",
    **kwargs: Any,
) -> PreparedModel:
    """`backend` is as for `twinfer.load`. So is `device`, or else "CPU" or "CUDA" (any GPU).

    Raises `UnsupportedError` for all that can be told without the inputs. Options meant for other
    implementations of the interface are ignored.
    """
    return PreparedModel(model, _opened(backend, device))


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str | int | None = None, **kwargs: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str | int | None = None,
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """A list holds one array for each operand that the node names. `outputs_info` is not needed."""
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(names):
            raise BindingError(f"{len(inputs)} arrays are given for the operands {names}")
        inputs = dict(zip(names, inputs))
    arrays = {name: np.asarray(x) for name, x in inputs.items()}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    opset = helper.make_opsetid("", opset_version or onnx.defs.onnx_opset_version())
    graph = helper.make_graph([node], node.op_type, declared, results)
    return run_model(helper.make_model(graph, opset_imports=[opset]), arrays, device, **kwargs)


def supports_device(device: str, *, backend: str = "opencl") -> bool:
    try:
        _opened(backend, device)
    except DeviceError:
        return False
    return True


def is_compatible(model: onnx.ModelProto, device: str | int | None = None, **kwargs: Any) -> bool:
    """Whether `prepare` would take the model."""
    try:
        prepare(model, device, **kwargs)
    except (DeviceError, ModelError, UnsupportedError):
        return False
    return True


def _compiled(backends: Sequence[Backend], network: Network) -> CompiledModel:
    if drawn := network.signature.random_tensors:
        raise UnsupportedError(
            f"this interface promises new random numbers in each run, but {drawn[0]!r} is drawn "
            "once; use twinfer.load"
        )
    return CompiledModel(network, backends)


def _opened(backend: _Backends, device: str | int | None) -> list[Backend]:
    listed = [backend] if isinstance(backend, str | Backend) else backend
    device = _DEVICES.get(device, device)
    return [registry.backend(x, device) if isinstance(x, str) else x for x in listed]


def _require_type(name: str, array: Array, element_type: int) -> None:
    declared = helper.tensor_dtype_to_np_dtype(element_type)
    if array.dtype != declared:
        raise BindingError(f"input {name!r} must be {declared}, but it is {array.dtype}")

"""Reads an ONNX model."""

from collections.abc import Mapping, Sequence
from functools import partial

import onnx

from twinfer.errors import ModelError, UnsupportedError
from twinfer.graph.lengths import has_length
from twinfer.graph.network import Network, Signature
from twinfer.graph.ops.base import require
from twinfer.graph.types import Shape
from twinfer.importers.arguments import Arguments
from twinfer.importers.folding import FoldingBuilder
from twinfer.importers.from_onnx import (
    constants,
    control_flow,
    einsum,
    elementwise,
    fourier,
    functions,
    grid_sample,
    linear,
    microsoft,
    movement,
    normalization,
    pooling,
    quantization,
    random_numbers,
    recurrent,
    reduction,
    regions,
    resize,
    rows,
    scatter,
    selection,
    softmax,
    transformers,
)
from twinfer.importers.from_onnx.local_functions import expanded_nodes
from twinfer.importers.from_onnx.node import FIRST_OPSET, OnnxNode, initializers, standard_opset
from twinfer.importers.from_onnx.schema import require_valid
from twinfer.importers.from_onnx.small_results import with_small_results
from twinfer.importers.from_onnx.tensors import admitted_type, to_array, to_dtype
from twinfer.importers.limits import Limits
from twinfer.importers.shapes import DeclaredShape, Open, ShapeSource, resolve_shapes
from twinfer.importers.translation import Lowering, Translation, blaming
from twinfer.importers.wiring import in_order

DEFAULT_PREFIX = "twinfer.default."
"""A metadata entry under this prefix and a dimension's name gives that dimension a default."""
_FIRST_IR_WITH_OPTIONAL_INPUTS = 4

LOWERINGS: dict[str, Lowering] = {
    **constants.LOWERINGS,
    **einsum.LOWERINGS,
    **elementwise.LOWERINGS,
    **fourier.LOWERINGS,
    **grid_sample.LOWERINGS,
    **linear.LOWERINGS,
    **movement.LOWERINGS,
    **normalization.LOWERINGS,
    **pooling.LOWERINGS,
    **quantization.LOWERINGS,
    **recurrent.LOWERINGS,
    **reduction.LOWERINGS,
    **regions.LOWERINGS,
    **resize.LOWERINGS,
    **rows.LOWERINGS,
    **scatter.LOWERINGS,
    **selection.LOWERINGS,
    **softmax.LOWERINGS,
}


def read_onnx(
    model: onnx.ModelProto,
    shapes: ShapeSource,
    arguments: Arguments | None = None,
    *,
    limits: Limits,
    every_tensor: bool = False,
    detached: Mapping[str, bytes | memoryview] | None = None,
) -> Network:
    """Import `model`. With `arguments`, its graph may depend on what its inputs hold.

    If they are empty, `UndeterminedError` means that nothing is amiss so far, but more must be
    known of the inputs. `detached` has the data that `detached_weights` took out of the model.
    """
    opset = _opset(model)
    with blaming("the model is invalid"):
        graph = model.graph
        nodes: Sequence[OnnxNode] = expanded_nodes(model, opset, limits)
        weights = initializers(graph)
        optional = optional_inputs(model)
        inputs = {
            entry.name: entry.type
            for entry in graph.input
            if entry.name in optional or entry.name not in weights
        }
        outputs = [entry.name for entry in graph.output]
        _require_text([*weights, *inputs, *outputs], nodes)
        defaults = _default_extents(model)
        nodes = in_order(nodes)
    declared = {name: _declared_shape(kind, defaults) for name, kind in inputs.items()}
    if arguments is not None and arguments.is_empty and not callable(shapes):
        declared = {
            x: shape for x, shape in declared.items() if x in shapes or shape.default is not None
        }
    signature = Signature(optional_inputs=optional)
    settled = resolve_shapes(declared, shapes, signature)
    has_lengths = any(map(has_length, settled.values())) or bool(arguments and arguments.counted)
    translation = Translation(nodes, [*inputs, *weights], outputs, limits, arguments, has_lengths)
    translation.builder.keeps_inexact = every_tensor
    fed = {name: kind for name, kind in inputs.items() if name in settled or name not in optional}
    _add_inputs(translation, fed, settled)
    _add_constants(translation, {x: w for x, w in weights.items() if x not in fed}, detached or {})
    for node in nodes:
        _add_node(translation, node)
    return translation.finish(signature, every_tensor)


def optional_inputs(model: onnx.ModelProto) -> frozenset[str]:
    """The inputs that have an initializer, which stands in for them unless they are fed.

    Early files had to list every initializer among the inputs, so theirs are only constants.
    """
    if model.ir_version < _FIRST_IR_WITH_OPTIONAL_INPUTS:
        return frozenset()
    return frozenset(initializers(model.graph)) & {entry.name for entry in model.graph.input}


def _opset(model: onnx.ModelProto) -> int:
    if not model.HasField("graph"):
        raise ModelError("the model has no graph")
    if not model.opset_import:
        raise ModelError("the model names no operator set; it may be truncated")
    return standard_opset(model.opset_import, onnx.defs.onnx_opset_version())


def _default_extents(model: onnx.ModelProto) -> dict[str, int]:
    given = {str(entry.key): str(entry.value) for entry in model.metadata_props}
    own = {key: text for key, text in given.items() if key.startswith(DEFAULT_PREFIX)}
    for key, text in own.items():
        require(text.isdecimal() and len(text) < 20, f"{key} is {text!r}, not an extent")
    return {key.removeprefix(DEFAULT_PREFIX): int(text) for key, text in own.items()}


def _require_text(names: list[str], nodes: Sequence[OnnxNode]) -> None:
    """Refuse names that are missing or not UTF-8, which protobuf hands over as bytes."""
    for name in [*names, *(text for node in nodes for text in (node.name, *node.outputs))]:
        if not isinstance(name, str):
            raise ModelError(f"the name {name!r} is not text; the model is damaged")
    if "" in names:
        raise ModelError("an input, an output or a constant has no name")


def _add_inputs(
    translation: Translation, inputs: Mapping[str, onnx.TypeProto], shapes: Mapping[str, Shape]
) -> None:
    for name, kind in inputs.items():
        try:
            if kind.WhichOneof("value") not in ("tensor_type", None):
                raise UnsupportedError("that are not dense tensors")
            with blaming(f"input {name!r} is invalid"):
                dtype = to_dtype(kind.tensor_type.elem_type)
            if name in shapes:
                translation.add_input(name, shapes[name], dtype)
            else:
                translation.postpone_input(name)
        except UnsupportedError as error:
            translation.refuse_tensor(name, f"inputs {error}", is_input=True)


def _add_constants(
    translation: Translation,
    weights: Mapping[str, onnx.TensorProto | onnx.SparseTensorProto],
    detached: Mapping[str, bytes | memoryview],
) -> None:
    limits = translation.builder.limits
    for name, tensor in weights.items():
        try:
            with blaming(f"constant {name!r} is invalid"):
                if name in detached and isinstance(tensor, onnx.TensorProto):
                    array = admitted_type(tensor.dims, tensor, limits).read(detached[name])
                else:
                    array = to_array(tensor, limits)
                translation.add_constant(name, array)
        except UnsupportedError as error:
            translation.refuse_tensor(name, f"constants {error}", is_input=False)


def _declared_shape(kind: onnx.TypeProto, defaults: Mapping[str, int]) -> DeclaredShape:
    """An input's shape. An open dimension may be a name, a negative number or nothing at all."""
    if kind.HasField("tensor_type") and not kind.tensor_type.HasField("shape"):
        return DeclaredShape(None)
    return DeclaredShape(
        tuple(
            dimension.dim_value
            if dimension.HasField("dim_value") and dimension.dim_value >= 0
            else Open(str(dimension.dim_param) or "?", defaults.get(dimension.dim_param))
            for dimension in kind.tensor_type.shape.dim
        )
    )


def _add_node(translation: Translation, node: OnnxNode) -> None:
    refused = translation.refused_tensors
    lowering = _lowering(translation.builder, node)
    if lowering is None:
        translation.refuse(node)
    elif _is_outdated(node):
        translation.refuse(node, f"of opset {node.opset} (convert to {FIRST_OPSET} or later)")
    elif culprits := [name for name in node.inputs if name in refused]:
        translation.refuse(node, f"on {refused[culprits[0]]}")
    else:
        with blaming(f"{node.kind} node {node.name!r} is invalid"):
            _require_valid(node)
        translation.lower(node, lowering)


def _require_valid(node: OnnxNode) -> None:
    if node.kind in microsoft.LOWERINGS:
        microsoft.require_valid(node)
    elif node.kind not in transformers.LOWERINGS:
        require_valid(node)


def _lowering_if_valid(builder: FoldingBuilder, node: OnnxNode) -> Lowering | None:
    if lowering := _lowering(builder, node):
        _require_valid(node)
    return lowering


def _lowering(builder: FoldingBuilder, node: OnnxNode) -> Lowering | None:
    if node.kind == "Constant":
        return partial(constants.constant, builder)
    if draw := random_numbers.LOWERINGS.get(node.kind):
        return partial(draw, builder)
    if flow := control_flow.LOWERINGS.get(node.kind):
        return partial(flow, builder, partial(_lowering_if_valid, builder))
    own = LOWERINGS.get(node.kind) or microsoft.LOWERINGS.get(node.kind)
    own = own or transformers.LOWERINGS.get(node.kind)
    lowering = own or functions.inlined(node, partial(_lowering, builder))
    return lowering and with_small_results(lowering)


def _is_outdated(node: OnnxNode) -> bool:
    return (
        node.opset < FIRST_OPSET
        and onnx.defs.has(node.kind, FIRST_OPSET)
        and onnx.defs.get_schema(node.kind, FIRST_OPSET).since_version > node.opset
    )

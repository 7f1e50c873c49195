"""Reads a TFLite model."""

import struct

import numpy as np

from twinfer.errors import GraphError, ModelError
from twinfer.graph.network import Network
from twinfer.graph.ops import Function
from twinfer.importers.arguments import Arguments
from twinfer.importers.from_tflite import (
    elementwise,
    linear,
    logic,
    movement,
    quantized,
    reduction,
    resize,
)
from twinfer.importers.from_tflite.flatbuffer import Fetch, Tensor, parse
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.from_tflite.operands import require_operands
from twinfer.importers.limits import DEFAULTS, Limits
from twinfer.importers.shapes import ShapeSource, resolve_shapes
from twinfer.importers.translation import Lowering, Translation, as_list, blaming
from twinfer.importers.value import Value
from twinfer.importers.wiring import in_order

LOWERINGS: dict[str, Lowering] = {
    **elementwise.LOWERINGS,
    **linear.LOWERINGS,
    **logic.LOWERINGS,
    **movement.LOWERINGS,
    **reduction.LOWERINGS,
    **resize.LOWERINGS,
}


def _no_files(location: str, offset: int, length: int) -> bytes:
    raise ModelError("it lies in another file; give the model's path instead")


def read_tflite(
    content: bytes,
    shapes: ShapeSource,
    arguments: Arguments | None = None,
    *,
    limits: Limits = DEFAULTS,
    fetch: Fetch = _no_files,
    signature: str | None = None,
    every_tensor: bool = False,
) -> Network:
    """Import the model in `content`. `fetch` reads its external buffers."""
    with blaming("the TFLite model is truncated or damaged"):
        graph = parse(content, fetch, limits, signature)
    tensors = graph.tensors
    translation = Translation(graph.nodes, tensors, graph.outputs, limits, arguments)
    declared = {name: tensors[name].shape for name in graph.inputs}
    for name, shape in resolve_shapes(declared, shapes, graph.signature).items():
        if obstacle := tensors[name].obstacle:
            translation.refuse_tensor(name, f"{obstacle} inputs", is_input=True)
        else:
            translation.add_input(name, shape, np.dtype(tensors[name].type_name))
            translation.builder.set_quantization(name, tensors[name].quantization)
    computed = {*graph.inputs, *(name for node in graph.nodes for name in node.outputs)}
    for name, tensor in tensors.items():
        if tensor.data is not None and name not in computed:
            translation.add_constant(name, tensor.data)
            translation.builder.set_quantization(name, tensor.quantization)
    for node in in_order(graph.nodes):
        involved = [tensors[name] for name in node.inputs + node.outputs if name]
        obstacles = (tensor.obstacle for tensor in involved)
        if node.kind not in LOWERINGS and node.kind not in quantized.LOWERINGS:
            translation.refuse(node)
        elif obstacle := next(filter(None, obstacles), None):
            translation.refuse(node, f"on {obstacle} tensors")
        elif not any(map(_is_quantized, involved)) and node.kind in LOWERINGS:
            translation.lower(node, _labelled(LOWERINGS[node.kind]))
        elif node.kind in quantized.LOWERINGS:
            translation.lower(node, _labelled(quantized.LOWERINGS[node.kind]))
        else:
            translation.refuse(node, "on quantised tensors")
    return translation.finish(graph.signature, every_tensor)


def _is_quantized(tensor: Tensor) -> bool:
    """Whether its scale counts. LiteRT computes on integers wider than 16 bits as they are."""
    return tensor.quantization is not None and np.dtype(tensor.type_name).itemsize <= 2


def _labelled(lowering: Lowering) -> Lowering:
    """Gives each result the quantisation that the file declares for it."""

    def lower(node: TfliteNode, *operands: Value | None) -> list[Value]:
        require_operands(node)
        try:
            lowered = lowering(node, *operands)
        except struct.error:
            raise GraphError("its options lie outside the file") from None
        results = as_list(lowered)
        for position, (y, declared) in enumerate(zip(results, node.result_quantizations)):
            if y.builder.types[y.name].quantization != declared:
                if y in operands:  # An operand keeps its own quantisation.
                    y = results[position] = y.map(Function.COPY)
                y.builder.set_quantization(y.name, declared)
        return results

    return lower

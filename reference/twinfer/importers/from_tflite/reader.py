"""Reads a TFLite model."""

import numpy as np

from twinfer.graph.network import Network
from twinfer.importers.from_tflite import elementwise, linear, movement, reduction, resize
from twinfer.importers.from_tflite.flatbuffer import parse
from twinfer.importers.shapes import Shapes, resolve_shapes
from twinfer.importers.translation import Lowering, Translation, blaming

LOWERINGS: dict[str, Lowering] = {
    **elementwise.LOWERINGS,
    **linear.LOWERINGS,
    **movement.LOWERINGS,
    **reduction.LOWERINGS,
    **resize.LOWERINGS,
}


def read_tflite(content: bytes, shapes: Shapes) -> Network:
    with blaming("the TFLite model is truncated or damaged"):
        graph = parse(content)
    tensors = graph.tensors
    translation = Translation(graph.nodes, tensors, graph.outputs)
    declared = {name: tensors[name].shape for name in graph.inputs}
    for name, shape in resolve_shapes(declared, shapes).items():
        if obstacle := tensors[name].obstacle:
            translation.refuse_tensor(name, f"{obstacle} inputs", is_input=True)
        else:
            translation.add_input(name, shape, np.dtype(tensors[name].type_name))
    computed = {*graph.inputs, *(name for node in graph.nodes for name in node.outputs)}
    for name, tensor in tensors.items():
        if tensor.data is not None and name not in computed:
            translation.add_constant(name, tensor.data)
    for node in graph.nodes:
        obstacles = (tensors[name].obstacle for name in node.inputs + node.outputs if name)
        if node.kind not in LOWERINGS:
            translation.refuse(node)
        elif obstacle := next(filter(None, obstacles), None):
            translation.refuse(node, f"on {obstacle} tensors")
        else:
            translation.lower(node, LOWERINGS[node.kind])
    return translation.finish()

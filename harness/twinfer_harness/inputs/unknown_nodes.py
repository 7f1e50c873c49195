"""Reads an ONNX model around the nodes that twinfer lacks, whose results a dump supplies."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from twinfer.errors import UnsupportedError
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer.importers import ModelSource
from twinfer.importers.files import read_content, read_external
from twinfer.importers.limits import default_limits
from twinfer.importers.sources import is_tflite
from twinfer_harness.system.text import listed

if TYPE_CHECKING:
    import onnx

_Read = TypeVar("_Read")


def around_unknown_nodes(
    model: ModelSource, dump: Mapping[str, Array], read: Callable[[ModelSource], _Read]
) -> tuple[_Read, list[str]]:
    """What `read` gives once it accepts the model, and the nodes that were taken out for that.

    A node's results become inputs. Its operands become outputs, so that what leads up to it must
    be judged too. Raises `UnsupportedError` if the dump lacks such a result.
    """
    removed: list[str] = []
    while True:
        try:
            return read(model), removed
        except UnsupportedError as error:
            if not error.refused_results or isinstance(model, Network) or is_tflite(model):
                raise
            model = _own_copy(model)
            refused = set(error.refused_results)
            nodes = [node for node in model.graph.node if refused.intersection(node.output)]
            used = {name for node in model.graph.node for name in node.input}
            used |= {output.name for output in model.graph.output}
            results = [name for node in nodes for name in node.output if name and name in used]
            if not nodes:
                raise
            if missing := [name for name in results if name not in dump]:
                advice = f"to judge the rest, add {listed(missing)} to the dump"
                raise UnsupportedError(f"{error}\n{advice}") from None
            removed += [f"{node.op_type} {node.name or node.output[0]!r}" for node in nodes]
            _take_out(model.graph, nodes, {name: dump[name] for name in results})


def _own_copy(model: "str | os.PathLike[str] | onnx.ModelProto") -> "onnx.ModelProto":
    import onnx  # It takes long to import.

    from twinfer.importers.from_onnx.external import parse_onnx

    if isinstance(model, str | os.PathLike):
        path, limits = Path(model), default_limits()
        return parse_onnx(read_content(path, limits), partial(read_external, path), limits)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def _take_out(
    graph: "onnx.GraphProto", nodes: "list[onnx.NodeProto]", results: Mapping[str, Array]
) -> None:
    from onnx import ValueInfoProto, helper

    operands = dict.fromkeys(name for node in nodes for name in node.input)
    for node in nodes:
        graph.node.remove(node)
    computed = {name for node in graph.node if node.input for name in node.output if name}
    computed -= {output.name for output in graph.output}
    graph.output.extend(ValueInfoProto(name=name) for name in operands if name in computed)
    for output in [output for output in graph.output if output.name in results]:
        graph.output.remove(output)
    declared = {entry.name: entry.type.tensor_type.elem_type for entry in graph.value_info}
    for name, array in results.items():
        kind = declared.get(name) or helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))

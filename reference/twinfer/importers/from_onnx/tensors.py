"""ONNX types and tensors as NumPy's."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from twinfer.errors import GraphError, UnsupportedError
from twinfer.graph.ops.base import require
from twinfer.graph.small_types import holder, is_small
from twinfer.graph.types import DTYPE_NAMES, Array, DType, TensorType
from twinfer.importers.limits import Limits, admit_tensor

_WEIGHT_TYPES = [getattr(onnx.TensorProto, x) for x in ("FLOAT", "FLOAT16", "INT8", "UINT8")]


def to_dtype(code: int) -> DType:
    require(code != onnx.TensorProto.UNDEFINED, "the element type is missing")
    require(code in onnx.TensorProto.DataType.values(), f"there is no element type {code}")
    dtype = helper.tensor_dtype_to_np_dtype(code)
    if dtype.name not in DTYPE_NAMES and not is_small(dtype):
        raise UnsupportedError(f"of type {onnx.TensorProto.DataType.Name(code).lower()}")
    return dtype


def to_array(tensor: onnx.TensorProto | onnx.SparseTensorProto, limits: Limits) -> Array:
    """The elements, read-only."""
    if isinstance(tensor, onnx.SparseTensorProto):
        array = _scattered(tensor, limits)
    else:
        array = _dense(tensor, limits)
    array.flags.writeable = False
    return array


def detached_weights(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, bytes]]:
    """The model less the data of its weights, and that data by name. `model` is used up.

    Protobuf copies data whenever it is read, so each import would have a copy of its own.
    """
    detached = {}
    for name, tensor in {tensor.name: tensor for tensor in model.graph.initializer}.items():
        is_plain = tensor.data_type in _WEIGHT_TYPES and not tensor.HasField("segment")
        if is_plain and tensor.HasField("raw_data"):
            detached[name] = tensor.raw_data
            tensor.ClearField("raw_data")
    # Protobuf frees a message's memory only with the whole message.
    rest = onnx.ModelProto()
    rest.CopyFrom(model)
    return rest, detached


def admitted_type(dims: Sequence[int], tensor: onnx.TensorProto, limits: Limits) -> TensorType:
    """The type of a constant with the elements of `tensor`, if it keeps to the limits."""
    declared = TensorType(tuple(dims), to_dtype(tensor.data_type))
    require(min(declared.shape, default=0) >= 0, "an extent is negative")
    admit_tensor(limits, declared.shape, holder(declared.dtype), f"constant {tensor.name!r}")
    return declared


def stored_bytes(declared: TensorType) -> int:
    """The length of a tensor's raw data, in which elements of less than a byte are packed."""
    if not is_small(declared.dtype):
        return declared.nbytes
    info = ml_dtypes.finfo if holder(declared.dtype).kind == "f" else ml_dtypes.iinfo
    return -(-declared.size * int(info(declared.dtype).bits) // 8)


def _dense(tensor: onnx.TensorProto, limits: Limits) -> Array:
    declared = admitted_type(tensor.dims, tensor, limits)
    is_here = tensor.data_location != onnx.TensorProto.EXTERNAL
    require(is_here, "its data lies in another file; give the model's path instead")
    require(not tensor.HasField("segment"), "it is only a segment of a tensor")
    if is_small(declared.dtype):
        return _unpacked(tensor, declared)
    if tensor.HasField("raw_data"):
        return declared.read(tensor.raw_data)
    count = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
    require(count == declared.size, f"{declared} has {declared.size} elements, not {count}")
    array = numpy_helper.to_array(tensor)
    return np.asarray(array.view(np.uint8) if array.dtype == bool else array, declared.dtype)


def _unpacked(tensor: onnx.TensorProto, declared: TensorType) -> Array:
    """The elements of a small type, of which a byte may hold several."""
    if tensor.HasField("raw_data"):
        needed, given = stored_bytes(declared), len(tensor.raw_data)
        require(given == needed, f"{declared} has {needed} bytes, but its data has {given}")
    try:
        return numpy_helper.to_array(tensor)
    except (IndexError, ValueError) as error:
        raise GraphError(f"its data is not that of {declared}: {error}") from None


def _scattered(tensor: onnx.SparseTensorProto, limits: Limits) -> Array:
    """A sparse tensor made dense. Each index is a flat position or a row of coordinates."""
    declared = admitted_type(tensor.dims, tensor.values, limits)
    values, indices = _dense(tensor.values, limits), _dense(tensor.indices, limits)
    extents = declared.shape if indices.ndim == 2 else (declared.size,)
    require(
        values.ndim == 1
        and indices.dtype.kind == "i"
        and indices.shape in (values.shape, (len(values), declared.rank or -1)),
        f"indices {list(indices.shape)} of {indices.dtype} do not fit values {list(values.shape)}",
    )
    rows = indices.reshape(len(values), len(extents))
    require(((rows >= 0) & (rows < extents)).all(), f"a sparse index leaves {declared}")
    dense = np.zeros(extents, declared.dtype)
    dense[tuple(rows.T)] = values
    return dense.reshape(declared.shape)

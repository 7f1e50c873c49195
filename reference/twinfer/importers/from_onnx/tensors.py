"""ONNX types and tensors as NumPy's."""

import numpy as np
import onnx
from onnx import numpy_helper

from twinfer.errors import GraphError, UnsupportedError
from twinfer.graph.types import Array, DType

_DTYPES = {"FLOAT": "float32", "DOUBLE": "float64", "FLOAT16": "float16", "BOOL": "bool"} | {
    f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)
}


def to_dtype(code: int) -> DType:
    name = onnx.TensorProto.DataType.Name(code)
    if name == "UNDEFINED":
        raise GraphError("the element type is missing")
    if name not in _DTYPES:
        raise UnsupportedError(f"of type {name.lower()}")
    return np.dtype(_DTYPES[name])


def to_array(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
    if isinstance(tensor, onnx.SparseTensorProto):
        values, indices = to_array(tensor.values), to_array(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, dense.shape)] = (
            values
        )
        return dense
    dtype = to_dtype(tensor.data_type)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise GraphError("its data lies in another file; give the model's path instead")
    return np.asarray(numpy_helper.to_array(tensor), dtype)

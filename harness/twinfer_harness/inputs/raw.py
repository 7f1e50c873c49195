"""Tensors as vendors' tools write them: the elements alone, in C order and little-endian."""

from dataclasses import dataclass

import numpy as np

from twinfer.errors import BindingError
from twinfer.graph.types import Array, TensorType

RAW_SUFFIXES = (".bin", ".raw")


@dataclass(frozen=True)
class RawTensor:
    """The file says nothing of type or shape, so both are the model's."""

    content: bytes

    def as_array(self, name: str, tensor: TensorType) -> Array:
        needed = tensor.size * tensor.dtype.itemsize
        if len(self.content) != needed:
            raise BindingError(
                f"{name!r} is {tensor}, which takes {needed:,} bytes, "
                f"but its raw file has {len(self.content):,}"
            )
        stored = np.dtype("uint8") if tensor.dtype.kind == "b" else tensor.dtype.newbyteorder("<")
        return np.frombuffer(self.content, stored).astype(tensor.dtype).reshape(tensor.shape)

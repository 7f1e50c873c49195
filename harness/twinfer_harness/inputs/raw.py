"""Tensors as vendors' tools write them: the elements alone, in C order and little-endian."""

from dataclasses import dataclass

from twinfer.errors import BindingError
from twinfer.graph.types import Array, TensorType

RAW_SUFFIXES = (".bin", ".raw")


@dataclass(frozen=True)
class RawTensor:
    """A file's bare bytes, whose type and shape are the model's."""

    content: bytes

    def as_array(self, name: str, tensor: TensorType) -> Array:
        if len(self.content) != tensor.nbytes:
            raise BindingError(
                f"{name!r} is {tensor}, which takes {tensor.nbytes:,} bytes, "
                f"but its raw file has {len(self.content):,}"
            )
        return tensor.read(self.content).copy()

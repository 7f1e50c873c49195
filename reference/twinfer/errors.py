"""Every error that twinfer raises on purpose. A refused call changes nothing."""

from collections.abc import Sequence
from typing import Self


class TwinferError(Exception):
    """Base of all twinfer errors."""


class ModelError(TwinferError):
    """A model file is unreadable or invalid."""


class UnsupportedError(TwinferError):
    """A valid model needs something that the importer or the backends lack."""

    refused_results: tuple[str, ...] = ()
    """The results of the nodes that the importer refused."""


class DeviceError(TwinferError):
    """There is no usable device, or the device failed."""


class StateError(TwinferError):
    """The call is not legal in the object's present state."""


class ArgumentError(TwinferError):
    """An argument is out of range, or of the wrong shape or type."""


class BindingError(TwinferError):
    """The arrays or ids given do not match the network's inputs and outputs."""


class MemoryImportError(TwinferError):
    """Caller memory cannot be adopted."""


class PlanError(TwinferError):
    """A memory plan is invalid."""

    plan: object = None
    """The network's plan, if the runtime refused one."""


class GraphError(TwinferError):
    """A graph is malformed."""


class ExecutionError(TwinferError):
    """A workload failed while it ran."""


class OperandError(ExecutionError):
    """These inputs have no result: an index is out of range, or an integer is divided by zero.

    The model still works afterwards.
    """

    def at(self, nodes: Sequence[str]) -> Self:
        """The same error, told of these nodes of the model."""
        return type(self)(f"node {', '.join(map(repr, nodes))}: {self}") if nodes else self


class HalfOverflowError(OperandError):
    """A finite value is too large for the half precision in which its float32 tensor is stored."""

    @classmethod
    def of(cls, tensor: str) -> Self:
        return cls(
            f"tensor {tensor!r} overflows half precision: a value is beyond 65,504, "
            "so these inputs need the precision float32"
        )

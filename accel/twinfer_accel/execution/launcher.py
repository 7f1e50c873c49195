"""What both ways of launching have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from twinfer.graph.types import Array
from twinfer_accel.devices.device import Program
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.memory.buffer import Buffer
from twinfer_accel.memory.queue import Queue


class Place(NamedTuple):
    """Where a tensor's first element lies."""

    buffer: Buffer
    offset: int
    itemsize: int


class Binding(NamedTuple):
    """What a kernel is bound to. The arrays only tell which bytes it uses, and hold no values."""

    places: Sequence[Place]
    read: Sequence[Array]
    written: Sequence[Array]


class Launcher(ABC):
    """One kernel on one queue."""

    @abstractmethod
    def set_places(self, places: Sequence[Place]) -> None: ...

    @abstractmethod
    def enqueue(self) -> None: ...


class Compiled(ABC):
    """A kernel with its constants where the device reads them."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = self.built = kernel
        """The second is what its program holds."""

    @abstractmethod
    def launcher(self, program: Program, queue: Queue) -> Launcher: ...

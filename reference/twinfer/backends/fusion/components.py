"""Components: primitives over tensor ids."""

import enum
import itertools
from collections.abc import Iterable

from twinfer.graph import ops


class ComponentType(enum.Enum):
    COMPLEX = enum.auto()
    SIMPLE = enum.auto()
    UNFUSABLE = enum.auto()
    OUTPUT = enum.auto()


class Stage(enum.Enum):
    PREPARE = enum.auto()
    RUN = enum.auto()


class ComponentServices:
    """Issues component ids."""

    def __init__(self) -> None:
        self._ids = itertools.count()

    def next_id(self) -> int:
        return next(self._ids)


class KernelComponent:
    """`op` from the tensors `sources` to the tensors `destinations`."""

    def __init__(
        self,
        id: int,
        op: ops.Op,
        sources: Iterable[int],
        destinations: Iterable[int],
        stage: Stage = Stage.RUN,
        origin: Iterable[str] = (),
    ) -> None:
        self.id = id
        self.op = op
        self.sources = tuple(sources)
        self.destinations = tuple(destinations)
        self.stage = stage
        self.origin = tuple(origin)
        """The model's nodes that it stands for, which its errors name."""

    @property
    def type(self) -> ComponentType:
        if isinstance(self.op, ops.Filter | ops.MatMul | ops.Pool | ops.Resize | ops.Reshape):
            return ComponentType.COMPLEX
        if isinstance(self.op, ops.ELEMENTWISE):
            return ComponentType.SIMPLE
        return ComponentType.UNFUSABLE

    def __repr__(self) -> str:
        return f"<{self.op.label} #{self.id}: {list(self.sources)} -> {list(self.destinations)}>"


class OutputComponent(KernelComponent):
    """Stores `source` to the user tensor `destination`."""

    def __init__(self, id: int, source: int, destination: int, stage: Stage = Stage.RUN) -> None:
        super().__init__(id, ops.Elementwise(ops.Function.COPY), [source], [destination], stage)

    @property
    def type(self) -> ComponentType:
        return ComponentType.OUTPUT

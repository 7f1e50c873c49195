"""What both formats offer."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Self

from twinfer.graph.network import Network
from twinfer.graph.types import Array, TensorType
from twinfer.importers.wiring import SourceNode


class ModelFile(ABC):
    """Never changes. Its nodes and tensors have the names that the import gives them."""

    suffix: ClassVar[str]
    path: Path | None = None
    """Where it lies, if it has not been edited."""
    has_other_signatures = False
    has_variables = False
    nodes: Sequence[SourceNode]
    """In a topological order."""
    inputs: Sequence[str]
    outputs: Sequence[str]

    @abstractmethod
    def read(self, inputs: Mapping[str, Array]) -> Network:
        """The network, with each of the file's tensors as an output."""

    @abstractmethod
    def cut(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        types: Mapping[str, TensorType],
        frozen: Mapping[str, Array],
        fixes_shapes: bool,
    ) -> Self:
        """What computes `outputs` from `inputs`, with the tensors of `frozen` made constants."""

    @abstractmethod
    def content(self, producer: str = "") -> bytes:
        """The file's bytes. A `producer` is named near their start."""

    def save(self, path: Path) -> None:
        path.write_bytes(self.content())

    def needed(self, known: Collection[str], outputs: Collection[str]) -> list[SourceNode]:
        """The nodes that lead from what is `known` to `outputs`."""
        wanted, nodes = set(outputs).difference(known), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs):
                nodes.append(node)
                wanted.update(name for name in node.inputs if name and name not in known)
        return nodes[::-1]

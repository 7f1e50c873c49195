"""A network: nodes in a topological order over named tensors with static shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from twinfer.errors import BindingError
from twinfer.graph.ops import Op, Reshape, Transpose
from twinfer.graph.types import Array, DType, TensorType

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Node:
    op: Op
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    origin: tuple[str, ...]
    """The model's nodes that this one stands for, in the model's names."""

    def __hash__(self) -> int:
        """The first result tells a network's nodes apart, however many operands one has."""
        return hash(self.outputs[:1])

    @property
    def output(self) -> str:
        """The result of a node that has only one."""
        (name,) = self.outputs
        return name

    def __str__(self) -> str:
        return f"{self.op.label} {', '.join(map(repr, self.origin))}".rstrip()


@dataclass(frozen=True)
class Derivation:
    """A tensor that a rewrite introduced holds the elements of `source`, rearranged by `moves`.

    `source` is a tensor of the model as imported. It need not exist after the rewrite.
    """

    source: str
    moves: tuple[Transpose | Reshape, ...] = ()


def updated(variable: str) -> str:
    return f"{variable}/updated"


@dataclass(frozen=True)
class Signature:
    """What a model's file says about calling the network, beyond the names of its tensors."""

    key: str | None = None
    """Which of a TFLite file's signatures the network is."""
    left_out: tuple[str, ...] = ()
    """The file's other signatures."""
    input_aliases: Mapping[str, str] = field(default_factory=dict)
    """The input behind each name that the signature gives."""
    output_aliases: Mapping[str, str] = field(default_factory=dict)
    optional_inputs: frozenset[str] = frozenset()
    """Inputs with a first value. Each is that constant unless the import has its shape."""
    small_types: Mapping[str, DType] = field(default_factory=dict)
    """The ml-dtypes type of each input and output that the network holds in a wider one."""
    assumptions: Mapping[str, bytes] = field(default_factory=dict)
    """What some inputs and outputs must hold, for the network to stand for the model.

    Those outputs are not the model's. Each means something only if the earlier ones hold.
    """
    random_tensors: tuple[str, ...] = ()
    """The results of the model's random nodes, which the network holds as constants."""
    inner_outputs: frozenset[str] = frozenset()
    """The outputs that only `every_tensor` has added."""
    kept: frozenset[str] = frozenset()
    """The inputs and outputs that may stay in working memory between runs, as a cache does."""
    variables: Mapping[str, Array] = field(default_factory=dict, compare=False)
    """The first value of each of a TFLite file's variables.

    Each is an optional input. Where it is given, its last value is the output `updated(name)`.
    """

    def unaliased(self, given: Mapping[str, _Value]) -> dict[str, _Value]:
        """What is `given` for the inputs, under the names of their tensors."""
        named: dict[str, _Value] = {}
        for name, value in given.items():
            tensor = self.input_aliases.get(name, name)
            if tensor in named:
                raise BindingError(f"input {tensor!r} is given twice, under two of its names")
            named[tensor] = value
        return named


@dataclass(frozen=True, eq=False)
class Network:
    """A frozen graph. Make one with `NetworkBuilder` or `read_model`.

    A rewrite keeps a tensor's name only if it keeps its meaning, and gives every computed
    tensor that it introduces an entry in `derivations`. So the harness can judge whatever a
    backend stores against the model as imported.
    """

    nodes: tuple[Node, ...]
    types: Mapping[str, TensorType]
    constants: Mapping[str, Array]
    inputs: tuple[str, ...]
    outputs: Mapping[str, str]
    """The tensor behind each output name. One tensor may serve several."""
    derivations: Mapping[str, Derivation] = field(default_factory=dict)
    signature: Signature = field(default_factory=Signature)

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    @cached_property
    def positions(self) -> Mapping[str, int]:
        """For every computed tensor, where its producer stands in `nodes`."""
        return {name: at for at, node in enumerate(self.nodes) for name in node.outputs}

    @property
    def model_outputs(self) -> list[str]:
        """The outputs, less those that only confirm an assumption."""
        assumed = self.signature.assumptions
        return [name for name in self.outputs if name not in assumed or name in self.inputs]

    @cached_property
    def output_tensors(self) -> frozenset[str]:
        return frozenset(self.outputs.values())

    @cached_property
    def readers(self) -> Mapping[str, tuple[Node, ...]]:
        """For every tensor, the nodes that read it, once for each operand."""
        found: dict[str, list[Node]] = {name: [] for name in self.types}
        for node in self.nodes:
            for name in node.inputs:
                found[name].append(node)
        return {name: tuple(nodes) for name, nodes in found.items()}

    def derivation(self, tensor: str) -> Derivation:
        """How `tensor` follows from a tensor of the model as imported."""
        return self.derivations.get(tensor) or Derivation(tensor)

    def __reduce__(self) -> tuple[type["Network"], tuple[object, ...]]:
        """Read-only mappings do not pickle, and a network must reach a child process."""
        parts = (self.nodes, {**self.types}, {**self.constants}, self.inputs, {**self.outputs})
        return Network, (*parts, {**self.derivations}, self.signature)

    def __repr__(self) -> str:
        return f"Network({len(self.nodes)} nodes, {list(self.inputs)} -> {list(self.outputs)})"

    def __str__(self) -> str:
        lines = [f"input {name}: {self.types[name]}" for name in self.inputs]
        for node in self.nodes:
            results = ", ".join(f"{name}: {self.types[name]}" for name in node.outputs)
            lines.append(f"{results} = {node.op.label}({', '.join(node.inputs)})")
        lines += [f"output {name} = {tensor}" for name, tensor in self.outputs.items()]
        return "\n".join(lines)

"""The walk over a model's nodes, which gathers everything unsupported into one error."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from twinfer.errors import GraphError, ModelError, UnsupportedError
from twinfer.graph.network import Network, Signature
from twinfer.graph.small_types import holder
from twinfer.graph.types import Array, DType, Shape
from twinfer.importers.arguments import Arguments, NeedsInputsError, UndeterminedError
from twinfer.importers.folding import FoldingBuilder
from twinfer.importers.lengths.formulas import FormulaBuilder
from twinfer.importers.limits import Limits
from twinfer.importers.recipes.small_types import convert
from twinfer.importers.value import Value
from twinfer.importers.wiring import SourceNode

Lowering: TypeAlias = Callable[..., Value | Sequence[Value]]
"""Takes the node, then its operands, with None for one that is left out.

It refuses a variant with an `UnsupportedError` whose text reads on from the operator's name,
such as "in training mode", and an invalid node with a `GraphError`.
"""

UNFORESEEN = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What malformed content provokes where a check is missing. The fuzzer fails on any of these."""


def as_list(lowered: Value | Sequence[Value]) -> list[Value]:
    """The results of a lowering, which may return a single one bare."""
    return [lowered] if isinstance(lowered, Value) else list(lowered)


def with_omitted(operands: Sequence[Value | None], count: int) -> list[Value | None]:
    """`count` optional operands, with None for those that the node leaves off its end."""
    return [*operands] + [None] * (count - len(operands))


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turn a fault in the model's content into a `ModelError` about `culprit`."""
    try:
        yield
    except GraphError as error:
        raise ModelError(f"{culprit}: {error}") from error
    except MemoryError as error:
        raise ModelError(f"there is not enough memory to import the model: {error}") from None
    except UNFORESEEN as error:
        raise ModelError(f"{culprit}, or twinfer has a bug: {error!r}") from error


@contextmanager
def needed_by(part: str, node: SourceNode) -> Iterator[None]:
    """Tell a refusal of `node` of the operator in whose `part` it lies."""
    try:
        yield
    except NeedsInputsError:
        raise
    except UnsupportedError as error:
        raise UnsupportedError(f"(its {part} needs {f'{node.kind} {error}'.rstrip()})") from None


class Translation:
    """Takes a model's inputs, constants and nodes, in order, and gives the network.

    After a refusal the walk goes on, to find the other missing operators. The tensors that it
    can no longer describe are lost.
    """

    def __init__(
        self,
        nodes: Sequence[SourceNode],
        sources: Iterable[str],
        outputs: Sequence[str],
        limits: Limits,
        arguments: Arguments | None = None,
        has_lengths: bool = False,
    ) -> None:
        results = (name for node in nodes for name in node.outputs)
        builder_type = FormulaBuilder if has_lengths else FoldingBuilder
        self.builder: FoldingBuilder = builder_type([*sources, *results], limits, arguments)
        self._outputs = outputs
        self._read = {*outputs, *(name for node in nodes for name in node.inputs)} - {""}
        self._values: dict[str, Value] = {}
        self._lost: set[str] = set()
        self._refusals: dict[str, list[str]] = {}
        self._refused_results: list[str] = []
        self._waiting: list[str] = []
        """The nodes that cannot be lowered without the elements of the inputs."""
        self.refused_tensors: dict[str, str] = {}

    def add_input(self, name: str, shape: Shape, dtype: DType) -> None:
        with blaming(f"input {name!r} is invalid"), np.errstate(all="ignore"):
            self.builder.begin(name)
            held = Value(self.builder, self.builder.input(name, shape, holder(dtype)))
            # The caller may give the wider type, with values that the small one lacks.
            self._values[name] = convert(held, dtype)

    def add_constant(self, name: str, array: Array) -> None:
        with blaming(f"constant {name!r} is invalid"):
            self._values[name] = Value.of(self.builder, array, name)

    def postpone_input(self, name: str) -> None:
        """Note an input whose shape is not known yet. The walk still finds what is missing."""
        self._lost.add(name)

    def refuse_tensor(self, name: str, what: str, *, is_input: bool) -> None:
        """Note an input or constant that the graph cannot hold."""
        self._lost.add(name)
        self.refused_tensors[name] = what
        if is_input or name in self._read:
            self._refusals.setdefault(what, []).append(name)

    def refuse(self, node: SourceNode, variant: str = "") -> None:
        self._refusals.setdefault(f"{node.kind} {variant}".rstrip(), []).append(node.name)
        self._refused_results += filter(None, node.outputs)
        self._lose(node)

    def lower(self, node: SourceNode, lowering: Lowering) -> None:
        if any(name in self._lost for name in node.inputs):
            self._lose(node)
            return
        self.builder.begin(node.name)
        try:
            with blaming(f"{node.kind} node {node.name!r} is invalid"), np.errstate(all="ignore"):
                results = lowering(node, *(self._value(x) if x else None for x in node.inputs))
                self._bind(node, as_list(results))
        except NeedsInputsError:
            self._waiting.append(node.name)
            self._lose(node)
        except UnsupportedError as error:
            self.refuse(node, str(error))
        except UndeterminedError:
            self._lose(node)

    def finish(self, signature: Signature, every_tensor: bool = False) -> Network:
        """The network. With `every_tensor`, each name of the model is one of its outputs."""
        if self._refusals:
            lines = (
                f"  {what}: {', '.join(map(repr, names))}" for what, names in self._refusals.items()
            )
            error = UnsupportedError("\n".join(["the model needs what is not supported:", *lines]))
            error.refused_results = tuple(self._refused_results)
            raise error
        if self._waiting:
            raise NeedsInputsError(
                f"what node {self._waiting[0]!r} becomes depends on the elements of the inputs, "
                "so the model can be read only with inputs"
            )
        if self._lost & self._read:
            raise UndeterminedError
        with blaming("the model's outputs are invalid"):
            for name in dict.fromkeys([*self._outputs, *(self._values if every_tensor else ())]):
                self.builder.output(self._value(name).name, name)
            network = self.builder.build()
        if every_tensor:
            signature = replace(signature, inner_outputs=frozenset(self._values) - {*self._outputs})
        return replace(network, signature=self._completed(signature, network))

    def _completed(self, signature: Signature, network: Network) -> Signature:
        """`signature`, with what the walk has learnt."""
        types = {name: self._value(name).small_type for name in (*network.inputs, *self._outputs)}
        return replace(
            signature,
            small_types={name: dtype for name, dtype in types.items() if dtype is not None},
            assumptions=self.builder.assumptions,
            random_tensors=tuple(self.builder.random_tensors),
        )

    def _value(self, name: str) -> Value:
        if name not in self._values:
            raise GraphError(f"no input, constant or earlier node gives {name!r}")
        return self._values[name]

    def _bind(self, node: SourceNode, results: Sequence[Value]) -> None:
        for name in node.outputs[len(results) :]:
            if name in self._read:
                raise UnsupportedError(f"with output {node.outputs.index(name)} in use")
        named = [(name, result) for name, result in zip(node.outputs, results) if name]
        for name, count in Counter(name for name, _ in named).items():
            if name in self._values or count > 1:
                raise GraphError(f"there is already a tensor called {name!r}")
        tensors = self.builder.claim([y.name for _, y in named], [name for name, _ in named])
        for (name, y), tensor in zip(named, tensors):
            self._values[name] = Value(self.builder, tensor, y.small_type)

    def _lose(self, node: SourceNode) -> None:
        self._lost.update(filter(None, node.outputs))

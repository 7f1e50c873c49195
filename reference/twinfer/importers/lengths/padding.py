"""Turns a network with lengths into an ordinary one, in which each length has a capacity."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from twinfer.errors import BindingError, OperandError, TwinferError
from twinfer.graph import ops
from twinfer.graph.lengths import SettledError, Sum, has_length, is_length, product_of
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Shape
from twinfer.importers.arguments import Arguments, InputSource
from twinfer.importers.lengths.capacities import Demands
from twinfer.importers.lengths.following import Pattern, follow_lengths
from twinfer.importers.lengths.formulas import Append, lengths_in
from twinfer.importers.lengths.masks import with_masks_apart
from twinfer.importers.lengths.room import Room
from twinfer.importers.lengths.rules import RULES
from twinfer.importers.lengths.served import PAST, Cache, Formulas, Padding
from twinfer.importers.limits import Limits, admit_network
from twinfer.importers.recipes.movement import concat, part_of
from twinfer.importers.shapes import DeclaredShape, Shapes
from twinfer.importers.translation import as_list, blaming
from twinfer.importers.value import Value


def read_padded(
    read: Callable[[Shapes, Arguments | None], Network],
    declared: Mapping[str, DeclaredShape],
    shapes: Mapping[str, Shape],
    limits: Limits,
    inputs: InputSource | None = None,
) -> tuple[Network, Padding] | None:
    """A network that serves these shapes and many like them, if the import can follow a length.

    With `inputs`, lengths may depend on them. Only a run then shows whether it serves a call.

    Any fault but those of `inputs` gives None: the import for just these shapes then succeeds, or
    says what is wrong.
    """
    try:
        followed = follow_lengths(read, declared, shapes, inputs)
        with blaming("the model cannot be padded"):
            return followed and _padded(*followed, shapes, limits)
    except (BindingError, OperandError):
        raise
    except (TwinferError, SettledError):
        return None


def _padded(
    network: Network,
    pattern: Pattern,
    variables: Sequence[int],
    shapes: Mapping[str, Shape],
    limits: Limits,
) -> tuple[Network, Padding] | None:
    if not (variables or pattern.counts):
        return None
    network = _needed(network)
    appends = {} if pattern.counts else dict(_appends(network))
    demands = Demands.of(network.types.values(), (_growth(network, x) for x in appends.values()))
    capacities = demands.capacities(variables)
    room = Room(network, capacities, limits)
    values, caches = _padded_values(room, network, pattern), {}
    for name, tensor in network.outputs.items():
        node = appends.get(name)
        room.builder.output(values[node.inputs[1] if node else tensor].name, name)
    positions, count = dict[str, int](), 0
    for name, node in appends.items():
        past, rows, *given = node.inputs
        if given and given[0] not in positions:
            positions[given[0]], count = count, count + values[given[0]].size
        first = positions[given[0]] if given else None
        caches[name] = Cache(past, _axis(node), _formulas(network, rows), first)
    starts = room.builder.fresh_name("starts")
    if positions:
        room.builder.output(concat([values[name] for name in positions], 0).name, starts)
    kept = {*caches, *(cache.input for cache in caches.values())}
    kept.update(name for name in network.inputs if caches and name.startswith(PAST))
    padded = with_masks_apart(room.build(), room.builder.fresh_name)
    padded = replace(padded, signature=replace(network.signature, kept=frozenset(kept)))
    admit_network(limits, padded)
    own = [name for name in network.model_outputs if name not in pattern.counts]
    outputs = {name: _formulas(network, network.outputs[name]) for name in own}
    numbers = tuple(room.numbers)
    return padded, Padding(
        dict(shapes),
        pattern,
        demands,
        capacities,
        room.lengths.name,
        numbers,
        outputs,
        caches,
        starts,
    )


def _padded_values(room: Room, network: Network, pattern: Pattern) -> dict[str, Value]:
    """Each tensor at its capacity, under its own name unless a rule handed on another."""
    builder = room.builder
    for name, array in network.constants.items():
        builder.constant(array, name)
        builder.types[name] = network.types[name]
    values = {name: Value(builder, name) for name in (*network.inputs, *network.constants)}
    counts = {
        number: (network.outputs[name], at)
        for number, (name, at) in enumerate(pattern.sources)
        if name in pattern.counts
    }
    for node in network.nodes:
        for number, (tensor, at) in counts.items():
            if tensor in values and number not in room.counts:
                listed = values[tensor].reshape((values[tensor].size,))
                room.counts[number] = part_of(listed, at).cast(np.int64)
        builder.begin(node.origin[0])
        operands = [values[name] for name in node.inputs]
        shapes = [network.types[name].shape for name in (*node.inputs, *node.outputs)]
        if operands and not (any(map(has_length, shapes)) or lengths_in(node.op)):
            results = operands[0].apply_many(node.op, *operands[1:])
        else:
            results = as_list(RULES[type(node.op)](room, node.op, shapes, *operands))
        if _feeds_weights(network, node):
            results = [room.masked(results[0], shapes[-1], [len(shapes[-1]) - 2], 0)]
        names = builder.claim([y.name for y in results], node.outputs)
        values.update(zip(node.outputs, (Value(builder, name) for name in names)))
    return values


def _feeds_weights(network: Network, node: Node) -> bool:
    """Whether `node` ends an activation or a norm, whose rows then meet a matrix of weights.

    Masking the dead rows here lets a backend leave out all that work for them.
    """
    if not isinstance(node.op, ops.Elementwise):
        return False
    shape, readers = network.types[node.output].shape, network.readers[node.output]
    rights = (reader.inputs[1] for reader in readers if isinstance(reader.op, ops.MatMul))
    has_weights = any(not has_length(network.types[right].shape) for right in rights)
    return has_weights and len(shape) > 1 and is_length(shape[-2])


def _needed(network: Network) -> Network:
    """Only what the outputs need. Most of a model's `Shape` arithmetic has been used up."""
    wanted, nodes = {*network.inputs, *network.outputs.values()}, []
    for node in reversed(network.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs, node.outputs)
            nodes.append(node)
    return replace(
        network,
        nodes=tuple(reversed(nodes)),
        types={name: x for name, x in network.types.items() if name in wanted},
        constants={name: x for name, x in network.constants.items() if name in wanted},
    )


def _appends(network: Network) -> Iterator[tuple[str, Node]]:
    """Each output that is an input with rows appended, where nothing else reads that input."""
    bindings = Counter(network.outputs.values())
    for name, tensor in network.outputs.items():
        node = network.producers.get(tensor)
        if not (node and isinstance(node.op, Append | ops.Concat)) or bindings[tensor] > 1:
            continue
        past, *others = node.inputs
        if past not in network.inputs or past in bindings or len(network.readers[past]) > 1:
            continue
        if len(others) != (2 if isinstance(node.op, Append) else 1):
            continue
        before, added, after = (
            product_of(network.types[x].shape[_axis(node)]) for x in (past, others[0], tensor)
        )
        sums = before.as_sum(), added.as_sum(), after.as_sum()
        are_plain = all(x.scale == len(x.factors) == 1 for x in (before, after))
        if are_plain and sums[0] and sums[1] and sums[0].plus(sums[1]) == sums[2]:
            yield name, node


def _growth(network: Network, node: Node) -> tuple[Sum, Sum]:
    before, after = (_formulas(network, x)[_axis(node)] for x in (node.inputs[0], node.output))
    return before.factors[0], after.factors[0]


def _axis(node: Node) -> int:
    assert isinstance(node.op, Append | ops.Concat)
    return node.op.axis


def _formulas(network: Network, tensor: str) -> Formulas:
    return tuple(map(product_of, network.types[tensor].shape))

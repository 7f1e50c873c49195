"""Gives each layer to a backend, and joins the backends with transfers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from twinfer.backends.base import Backend
from twinfer.backends.weights import Weights
from twinfer.compiler.options import Options
from twinfer.errors import UnsupportedError
from twinfer.graph.loops import unrolled
from twinfer.graph.network import Network, Node, Signature
from twinfer.graph.ops import Transfer
from twinfer.graph.types import TensorType
from twinfer.tensors.storage import MemorySource


@dataclass(frozen=True, eq=False)
class OptimizedNetwork:
    """What `optimize` gives."""

    network: Network
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    """These two are as the model declares them."""
    signature: Signature
    owners: dict[str, Backend]
    """The backend that holds each input and computed tensor. A node runs where its result is."""
    backends: tuple[Backend, ...]
    options: Options
    debug: bool
    half_weights: frozenset[str]
    """The constants that were rounded to half."""
    weights: Weights = field(default_factory=Weights)
    """Shared by every load of this network."""

    def owner(self, tensor: str) -> Backend:
        """The backend of a tensor, or the first one for a constant."""
        return self.owners.get(tensor, self.backends[0])


def with_loops_for(backend: Backend, network: Network) -> Network:
    """`network`, with each loop unrolled that `backend` does not run."""
    return unrolled(network, lambda node: not backend.runs_loops or backend.refusal(node, network))


def assign(network: Network, backends: Sequence[Backend]) -> dict[str, Backend]:
    """The backend of each tensor that is not a constant. An input goes to its first reader's."""
    owners: dict[str, Backend] = {}
    refused = []
    for node in network.nodes:
        reasons = []
        for backend in backends:
            reason = backend.refusal(node, network)
            if reason is None:
                owners.update(dict.fromkeys(node.outputs, backend))
                break
            reasons.append(f"{backend.name}: {reason}")
        else:
            refused.append(f"  {node} ({'; '.join(reasons)})")
    if refused:
        raise UnsupportedError("\n".join(["no listed backend can run these layers:", *refused]))
    for name in network.inputs:
        readers = network.readers[name]
        owners[name] = owners[readers[0].outputs[0]] if readers else backends[0]
    return owners


def insert_transfers(
    network: Network, owners: dict[str, Backend], options: Options
) -> tuple[Network, dict[str, Backend]]:
    """The network with a transfer on each edge between backends, and its tensors' owners."""
    owners = dict(owners)
    nodes, types, derivations = [], dict(network.types), dict(network.derivations)
    copies: dict[tuple[str, Backend], str] = {}
    for node in network.nodes:
        target = owners[node.outputs[0]]
        for name in node.inputs:
            source = owners.get(name, target)
            if source is target or (name, target) in copies:
                continue
            copy = f"{name}@{target.name}"
            while copy in types:
                copy += "'"
            both_import = MemorySource.MALLOC in source.import_flags & target.import_flags
            transfer = Transfer(options.import_between_backends and both_import)
            nodes.append(Node(transfer, (name,), (copy,), node.origin))
            copies[name, target], owners[copy] = copy, target
            types[copy], derivations[copy] = types[name], network.derivation(name)
        nodes.append(replace(node, inputs=tuple(copies.get((x, target), x) for x in node.inputs)))
    return replace(network, nodes=tuple(nodes), types=types, derivations=derivations), owners

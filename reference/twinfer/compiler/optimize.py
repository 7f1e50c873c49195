"""Passes, layout, and the choice of a backend for each layer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from twinfer.backends import registry
from twinfer.compiler.passes import PASSES, run_passes
from twinfer.compiler.passes.half_weights import round_weights_to_half
from twinfer.errors import ArgumentError, UnsupportedError
from twinfer.graph.network import Network, Node
from twinfer.graph.ops import Transfer
from twinfer.tensors.storage import MemorySource

if TYPE_CHECKING:
    from twinfer.backends.base import Backend


@dataclass(frozen=True, kw_only=True)
class Options:
    """The precision, and switches for finding out which mechanism a fault lives in."""

    precision: str = "float32"
    """With "float16", a float32 model's tensors and weights are stored as half."""
    passes: Collection[str] = tuple(PASSES)
    fusion: bool = True
    sub_tensors: bool = True
    in_place: bool = True
    wait_after_each_step: bool = False
    import_between_backends: bool = False
    winograd: bool = True
    """Whether a backend may use Winograd's convolution, which is faster and rounds more."""

    def __post_init__(self) -> None:
        if self.precision not in ("float32", "float16"):
            raise ArgumentError(f"the precision is float32 or float16, not {self.precision!r}")


@dataclass(frozen=True, eq=False)
class OptimizedNetwork:
    network: Network
    owners: dict[str, "Backend"]
    """The backend that holds each input and computed tensor. A node runs where its result is."""
    backends: tuple["Backend", ...]
    options: Options
    debug: bool
    half_weights: frozenset[str]
    """The constants that were rounded to half."""


def optimize(
    network: Network,
    backends: Sequence["Backend | str"],
    debug: bool = False,
    options: Options | None = None,
) -> OptimizedNetwork:
    """Rewrite a copy of `network`, and give each layer to the first of `backends` that runs it.

    With `debug` nothing is fused or overwritten in place, so a callback can see every layer.
    """
    if isinstance(backends, str) or not backends:
        raise ArgumentError("optimize() needs a list of at least one backend")
    chosen = tuple(registry.backend(b) if isinstance(b, str) else b for b in backends)
    options = options or Options()
    if debug:
        options = replace(options, fusion=False, in_place=False)
    network = chosen[0].lay_out(run_passes(network, options.passes))
    half_weights: frozenset[str] = frozenset()
    if options.precision == "float16":
        network, half_weights = round_weights_to_half(network)
    network, owners = _insert_transfers(network, _assign(network, chosen), chosen[0], options)
    return OptimizedNetwork(network, owners, chosen, options, debug, half_weights)


def _assign(network: Network, backends: Sequence["Backend"]) -> dict[str, "Backend"]:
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
    return owners


def _insert_transfers(
    network: Network, owners: dict[str, "Backend"], first: "Backend", options: Options
) -> tuple[Network, dict[str, "Backend"]]:
    for name in network.inputs:
        readers = network.readers[name]
        owners[name] = owners[readers[0].outputs[0]] if readers else first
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

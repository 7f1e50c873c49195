"""Graph passes and layouts that change what a network means."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from twinfer.compiler import passes
from twinfer.compiler.passes.draft import Draft, Layer
from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.ops import Function
from twinfer_accel.backend import OpenCLBackend
from twinfer_harness.selftest.planting import Family, Original, Planter
from twinfer_harness.selftest.sites import is_a

family = Family("rewrites")


def _misread(planter: Planter, kind: type[ops.Op] | Function, change: Callable[[Any], Any]) -> None:
    """The passes take the site's nodes of `kind` for what `change` makes of their operators."""
    done: set[Layer] = set()

    def rewrite(original: passes.Pass, draft: Draft, layer: Layer) -> bool:
        for own in filter(None, (layer, *map(draft.producers.get, layer.inputs))):
            if own not in done and is_a(own.op, kind) and own.origin <= {*planter.site.step.origin}:
                done.add(own)
                planter.confirm()
                own.op = change(own.op)
        return original(draft, layer)

    planter.set(passes, "PASSES", {name: partial(rewrite, p) for name, p in passes.PASSES.items()})


@family.fault(lambda site: site.covers(ops.BatchNorm))
def batch_norm_folded_without_epsilon(planter: Planter) -> None:
    _misread(planter, ops.BatchNorm, lambda op: replace(op, epsilon=0))


@family.fault(lambda site: site.covers(Function.SUB) and not site.runs(Function.SUB))
def subtraction_folded_as_addition(planter: Planter) -> None:
    _misread(planter, Function.SUB, lambda op: ops.Elementwise(Function.ADD))


@family.fault(lambda site: site.covers(ops.Pad) and site.runs(ops.Conv))
def pad_folded_on_the_wrong_side(planter: Planter) -> None:
    _misread(planter, ops.Pad, lambda op: replace(op, pads=tuple(pad[::-1] for pad in op.pads)))


def _change_layout(planter: Planter, change: Callable[[Node, Network], ops.Op]) -> None:
    """After the layout, each of the site's nodes has the operator that `change` gives."""

    def lay_out(original: Original, backend: OpenCLBackend, model: Network) -> Network:
        network: Network = original(backend, model)
        nodes = tuple(
            replace(node, op=change(node, network)) if node in planter.site.step.nodes else node
            for node in network.nodes
        )
        if nodes != network.nodes:
            planter.confirm()
        return replace(network, nodes=nodes)

    planter.wrap(OpenCLBackend, "lay_out", lay_out)


@family.fault(lambda site: isinstance(site.anchor, ops.Softmax))
def axis_not_moved_with_the_layout(planter: Planter) -> None:
    def change(node: Node, network: Network) -> ops.Op:
        op, rank = node.op, network.types[node.output].rank
        return ops.Softmax((op.axis + rank // 2) % rank) if isinstance(op, ops.Softmax) else op

    _change_layout(planter, change)


@family.fault(lambda site: site.runs(ops.Transpose))
def transpose_taken_for_a_reshape(planter: Planter) -> None:
    def change(node: Node, network: Network) -> ops.Op:
        is_transpose = isinstance(node.op, ops.Transpose)
        return ops.Reshape(network.types[node.output].shape) if is_transpose else node.op

    _change_layout(planter, change)

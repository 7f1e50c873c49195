"""Graph rewrites that every backend shares."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TypeAlias

from twinfer.compiler.passes import affine, normalization, padding, reorders, reshapes
from twinfer.compiler.passes.draft import Draft, Layer
from twinfer.errors import ArgumentError
from twinfer.graph.network import Network
from twinfer.graph.ops import Permute, Transpose

__all__ = ["PASSES", "ROUNDING_PASSES", "Pass", "run_passes"]

Pass: TypeAlias = Callable[[Draft, Layer], bool]
"""Rewrites a pattern that ends at the layer, and says whether there was one."""

PASSES: Mapping[str, Pass] = MappingProxyType(
    {
        "add_broadcast_reshape": reshapes.add_broadcast_reshape,
        "squash_equal_siblings": reshapes.squash_equal_siblings,
        "optimize_inverse_permutes": partial(reorders.cancel_inverse, Permute),
        "optimize_inverse_transposes": partial(reorders.cancel_inverse, Transpose),
        "move_permute_up": partial(reorders.move_up, Permute),
        "move_transpose_up": partial(reorders.move_up, Transpose),
        "permute_as_reshape": partial(reorders.as_reshape, Permute),
        "transpose_as_reshape": partial(reorders.as_reshape, Transpose),
        "optimize_consecutive_reshapes": reshapes.merge_consecutive,
        "fold_pad_into_convolution2d": partial(padding.fold_pad, depthwise=False),
        "fold_pad_into_depthwise_convolution2d": partial(padding.fold_pad, depthwise=True),
        "permute_and_batch_to_space_as_depth_to_space": partial(
            reorders.as_depth_to_space, Permute
        ),
        "transpose_and_batch_to_space_as_depth_to_space": partial(
            reorders.as_depth_to_space, Transpose
        ),
        "fuse_batch_norm": affine.fuse_batch_norm,
        "fuse_affine": affine.fuse_affine,
        "fuse_normalization": normalization.fuse_normalization,
    }
)

ROUNDING_PASSES = frozenset({"fuse_batch_norm", "fuse_affine", "fuse_normalization"})
"""The passes that change rounding. The others keep every bit."""

_LATE_PASSES = frozenset({"move_permute_up", "move_transpose_up"})
"""These wait for the others: a reorder could come between a convolution and its scale."""


def run_passes(network: Network, names: Collection[str] = PASSES) -> Network:
    """A copy of `network`, rewritten from the outputs backwards until no named pass applies.

    Whatever the names, unread layers and constants go, and a reshape or reorder of a constant
    becomes a constant. An output may end up on an input, a constant or another output's tensor.
    """
    if unknown := sorted(set(names) - PASSES.keys()):
        raise ArgumentError(f"there is no pass called {unknown[0]!r}; try {', '.join(PASSES)}")
    draft = Draft(network)
    for node in network.nodes:
        draft.add(node.op, node.inputs, node.outputs, node.origin)
    draft.close(network.outputs)

    chosen = [name for name in PASSES if name in names]
    early = [PASSES[name] for name in chosen if name not in _LATE_PASSES]
    late = [PASSES[name] for name in chosen if name in _LATE_PASSES]
    _settle(draft, [reshapes.fold_constant, *early])
    if late:
        _settle(draft, [reshapes.fold_constant, *early, *late])
    return draft.network()


def _settle(draft: Draft, passes: Sequence[Pass]) -> None:
    for layer in draft.unsettled():
        for rewrite in passes:
            if rewrite(draft, layer):
                break

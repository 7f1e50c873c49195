"""The calls of a generation: a prompt, and the tokens after it.

A model says only which dimensions are open, so inputs are told apart by their usual names.
"""

from collections.abc import Collection, Mapping

import numpy as np

from twinfer.errors import ArgumentError
from twinfer.graph.types import Array
from twinfer.importers.lengths.served import PAST
from twinfer.importers.shapes import DeclaredShape, Open
from twinfer.importers.sources import ModelSource, open_model
from twinfer_harness.inputs.generated import generate_inputs
from twinfer_harness.inputs.lengths import declared_shapes

_PROMPT = 5
_MASK, _POSITIONS, _ENCODER = "mask", "position", "encoder"


def drawn_prompt(model: ModelSource, signature: str | None, seed: int) -> dict[str, Array] | None:
    """A few tokens before an empty cache, if the model is a decoder with open dimensions."""
    read = open_model(model, signature=signature)
    declared = declared_shapes(read)
    if not any(name.startswith(PAST) and _lengths(x) for name, x in declared.items()):
        return None
    shapes = {}
    for name, shape in declared.items():
        length = 0 if name.startswith(PAST) and _ENCODER not in name else _PROMPT
        dimensions = enumerate(shape.dimensions or ())
        shapes[name] = [(length if at else 1) if isinstance(x, Open) else x for at, x in dimensions]
    inputs = generate_inputs(read(shapes), seed)
    for name, x in inputs.items():
        if _MASK in name:
            inputs[name] = np.ones_like(x)
        elif _POSITIONS in name and x.ndim:
            inputs[name] = (np.zeros_like(x) + np.arange(x.shape[-1])).astype(x.dtype)
    return inputs


class Calls:
    """Makes each call's inputs from those of the `first`, but for the `carried` ones."""

    def __init__(
        self,
        declared: Mapping[str, DeclaredShape],
        first: Mapping[str, Array],
        carried: Collection[str],
    ) -> None:
        self._first = {name: x for name, x in first.items() if name not in carried}
        self._axes = {name: axes[-1] for name in self._first if (axes := _lengths(declared[name]))}
        tokens = [name for name in self._axes if _MASK not in name and _ENCODER not in name]
        if not tokens:
            raise ArgumentError("no input of the model has an open axis for its tokens")
        self._label = _label(declared[tokens[0]], self._axes[tokens[0]])
        self._labels = {name: _label(declared[name], axis) for name, axis in self._axes.items()}
        self._count = first[tokens[0]].shape[self._axes[tokens[0]]]

    def after(self, added: int, count: int) -> dict[str, Array]:
        """For `count` tokens, when `added` have followed the first call's. Its tokens recur."""
        inputs = dict(self._first)
        for name, axis in self._axes.items():
            x = np.moveaxis(inputs[name], axis, -1)
            if _MASK in name and _ENCODER not in name:
                x = np.concatenate([x, np.ones((*x.shape[:-1], added + count), x.dtype)], -1)
            elif _POSITIONS in name:
                x = x[..., -1:] + np.arange(added + 1, added + count + 1, dtype=x.dtype)
            elif (self._labels[name], x.shape[-1]) == (self._label, self._count):
                x = x.take(range(added, added + count), -1, mode="wrap")
            inputs[name] = np.ascontiguousarray(np.moveaxis(x, -1, axis))
        return inputs


def _lengths(shape: DeclaredShape) -> list[int]:
    return [at for at, x in enumerate(shape.dimensions or ()) if at and isinstance(x, Open)]


def _label(shape: DeclaredShape, axis: int) -> str:
    return str((shape.dimensions or ())[axis])

"""A model's compiled shapes, which share their weights and their working memory."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from twinfer.api.compiled import CompiledModel
from twinfer.api.lengths.padded import PaddedCall
from twinfer.api.memories import SharedMemory
from twinfer.backends.weights import Weights, bytes_held
from twinfer.compiler.assignment import OptimizedNetwork
from twinfer.graph.types import Shape
from twinfer.importers.lengths.padding import Padding

_Key: TypeAlias = frozenset[tuple[str, Shape]] | Padding

_KEPT_BYTES = 256 * 2**20
"""What the other shapes may add to the latest one. A larger model may double its size."""
_STEP_BYTES = 16 * 2**10
"""About what a step takes beside its weights: its source, plan, handles and launch."""


class CompiledShapes:
    """The shapes that were used last, for as many as fit."""

    def __init__(self) -> None:
        self._models: dict[_Key, CompiledModel] = {}
        """In the order of their latest uses."""
        self._weights = Weights()
        self._idle: list[SharedMemory] = []

    def find(self, shapes: Mapping[str, Shape]) -> CompiledModel | None:
        """The model that was compiled for just these shapes."""
        return self._use(frozenset(shapes.items()))

    def find_padded(self, shapes: Mapping[str, Shape]) -> PaddedCall | None:
        """A call of the padded network that serves these shapes."""
        for key, model in reversed(self._models.items()):
            if isinstance(key, Padding) and (variables := key.match(shapes)):
                self._use(key)
                return PaddedCall(model, key, shapes, variables)
        return None

    def _use(self, key: _Key) -> CompiledModel | None:
        if model := self._models.pop(key, None):
            self._models[key] = model
        return model

    def share_constants(self, optimized: OptimizedNetwork) -> OptimizedNetwork:
        """The same network, on the arrays of the kept shapes wherever they are equal."""
        weights = Weights(self._weights)
        constants = {
            name: weights.share(array, "host", np.asarray)
            for name, array in optimized.network.constants.items()
        }
        network = replace(optimized.network, constants=constants)
        return replace(optimized, network=network, weights=weights)

    def add(self, optimized: OptimizedNetwork, padding: Padding | None = None) -> CompiledModel:
        """Compile a network that `share_constants` gave, and drop the shapes that no longer fit."""
        model = CompiledModel(optimized, idle=self._idle)
        shapes = frozenset((name, x.shape) for name, x in model.inputs.items())
        self._models[padding or shapes] = model
        own = _size([model])
        while _size(list(self._models.values())) > own + max(own, _KEPT_BYTES):
            del self._models[next(iter(self._models))]
            self._idle.clear()  # Their handles would keep the dropped plan alive.
        return model


def _size(models: list[CompiledModel]) -> int:
    steps = sum(len(model.plan.steps) for model in models)
    return bytes_held(model.optimized.weights for model in models) + steps * _STEP_BYTES

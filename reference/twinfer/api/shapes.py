"""A model's compiled shapes, which share their weights and their working memory."""

import gc
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from twinfer.api.compiled import CompiledModel
from twinfer.api.lengths.padded import PaddedCall
from twinfer.api.memories import SharedMemory
from twinfer.api.stored.models import Restored, StoredModel
from twinfer.backends.weights import Weights, bytes_held
from twinfer.compiler.assignment import OptimizedNetwork
from twinfer.graph.types import Shape
from twinfer.importers.lengths.served import Padding

_Key: TypeAlias = frozenset[tuple[str, Shape]] | Padding

_KEPT_BYTES = 256 * 2**20
"""What the other shapes may add to the latest one. A larger model may double its size."""
_STEP_BYTES = 16 * 2**10
"""About what a step takes beside its weights: its source, plan, handles and launch."""


class CompiledShapes:
    """The shapes that were used last, for as many as fit. With `stored`, the cache has the rest."""

    def __init__(self, stored: StoredModel | None = None) -> None:
        self._models: dict[_Key, CompiledModel] = {}
        """In the order of their latest uses."""
        self._stored, self._weights = stored, Weights()
        self._idle: list[SharedMemory] = []
        if stored:
            self._weights.release = stored.release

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

    def restore(self, shapes: Mapping[str, Shape]) -> CompiledModel | None:
        """`find`, in the cache."""
        found = self._stored and self._stored.find(shapes, Weights(self._weights))
        return self._add_restored(found) if found else None

    def restore_padded(self, shapes: Mapping[str, Shape]) -> PaddedCall | None:
        """`find_padded`, in the cache."""
        if found := self._stored and self._stored.find_padded(shapes, Weights(self._weights)):
            self._add_restored(found)
        return self.find_padded(shapes)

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
        if self._stored:
            self._stored.keep(model, padding)
            self._stored.release()
        return self._hold(model, padding)

    def forget_if_stored(self) -> bool:
        """Drop the padded network that was used last, if the cache has it."""
        padding = next(x for x in reversed(self._models) if isinstance(x, Padding))
        if not (self._stored and self._stored.has_padded(padding)):
            return False
        del self._models[padding]
        gc.collect()
        return True

    def _use(self, key: _Key) -> CompiledModel | None:
        if model := self._models.pop(key, None):
            self._models[key] = model
        return model

    def _add_restored(self, found: Restored) -> CompiledModel:
        model = CompiledModel(found.optimized, idle=self._idle, plan=found.plan)
        return self._hold(model, found.padding)

    def _hold(self, model: CompiledModel, padding: Padding | None) -> CompiledModel:
        key = padding or frozenset((name, x.shape) for name, x in model.inputs.items())
        if self._models.pop(key, None):
            self._idle.clear()
        self._models[key] = model
        own = _size([model])
        while _size(list(self._models.values())) > own + max(own, _KEPT_BYTES):
            del self._models[next(iter(self._models))]
            self._idle.clear()  # Their handles would keep the dropped plan alive.
        return model


def _size(models: list[CompiledModel]) -> int:
    steps = sum(len(model.plan.steps) for model in models)
    return bytes_held(model.optimized.weights for model in models) + steps * _STEP_BYTES

"""Runs a padded network on a caller's arrays: gives them room, and cuts the results to length."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinfer.api.arrays import as_array, as_input
from twinfer.api.compiled import CompiledModel
from twinfer.graph.types import Array, Shape, TensorType
from twinfer.importers.lengths.served import Cache, Formulas, Padding
from twinfer.tensors.info import TensorInfo


@dataclass(frozen=True)
class PaddedCall:
    """A padded network, at the shapes of one call."""

    model: CompiledModel
    padding: Padding
    shapes: Mapping[str, Shape]
    variables: Sequence[int]

    @property
    def inputs(self) -> dict[str, TensorInfo]:
        types = self.model.optimized.inputs
        return {name: TensorInfo.of(types[name].with_shape(x)) for name, x in self.shapes.items()}

    @property
    def outputs(self) -> dict[str, TensorInfo]:
        types = self.model.optimized.outputs
        return {
            name: TensorInfo.of(types[name].with_shape(self.live(formulas)))
            for name, formulas in self.padding.outputs.items()
        }

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name. Each cache is a view on a new array of its capacity."""
        padded = self.padded(inputs)
        results = self.model.run(padded)
        outputs = self.cut(results)
        for name, cache in self.padding.caches.items():
            whole, shape = padded[cache.input], self.shapes[cache.input]
            if np.may_share_memory(whole, inputs[cache.input]):
                whole = _with_room(whole[_corner(shape)], whole.shape)
            outputs[name] = whole[_corner(self.live(self.padding.outputs[name]))]
            rows = results[name][_corner(self.live(cache.rows))]
            _append(cache, outputs[name], rows, self.starts(cache, results))
        return {name: outputs[name] for name in self.padding.outputs}

    def padded(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        return padded_inputs(self.padding, self.model.optimized.inputs, inputs, self.variables)

    def cut(self, results: Mapping[str, Array]) -> dict[str, Array]:
        """The model's outputs at their live shapes, but for the caches."""
        outputs = {}
        for name, formulas in self.padding.outputs.items():
            if name not in self.padding.caches:
                whole, shape = results[name], self.live(formulas)
                outputs[name] = whole if shape == whole.shape else whole[_corner(shape)].copy()
        return outputs

    def starts(self, cache: Cache, results: Mapping[str, Array]) -> list[int]:
        """The first new row of each batch entry, if they have lengths of their own."""
        if cache.starts is None:
            return []
        stop = cache.starts + self.shapes[cache.input][0]
        listed: list[int] = results[self.padding.starts][cache.starts : stop].tolist()
        return listed

    def live(self, formulas: Formulas) -> Shape:
        return tuple(x.value(self.variables) if x.factors else x.scale for x in formulas)


def padded_inputs(
    padding: Padding,
    types: Mapping[str, TensorType],
    inputs: Mapping[str, Any],
    variables: Sequence[int],
) -> dict[str, Array]:
    """The inputs of a padded network, which has these `types`, for the model's own `inputs`."""
    caches = {cache.input for cache in padding.caches.values()}
    padded = {padding.lengths: np.array([x.value(variables) for x in padding.numbers], np.int64)}
    for name, given in inputs.items():
        wanted = types[name]
        live = as_input(name, given, wanted.with_shape(as_array(name, given).shape))
        if live.shape == wanted.shape:
            padded[name] = live
        elif name not in caches:
            padded[name] = np.zeros(wanted.shape, live.dtype)
            padded[name][_corner(live.shape)] = live
        elif _is_corner_of_its_base(live, wanted.shape):
            padded[name] = np.asarray(live.base)
        else:
            padded[name] = _with_room(live, wanted.shape)
    return padded


def _corner(shape: Shape) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _with_room(live: Array, shape: Shape) -> Array:
    """A cache in an array of its capacity. The spare room is never used, so it is not cleared."""
    whole = np.empty(shape, live.dtype)
    whole[_corner(live.shape)] = live
    return whole


def _is_corner_of_its_base(live: Array, shape: Shape) -> bool:
    """Whether a cache already has its room, as one does that an earlier run returned."""
    base = live.base
    return (
        type(base) is np.ndarray
        and (base.shape, base.dtype, base.strides) == (shape, live.dtype, live.strides)
        and base.ctypes.data == live.ctypes.data
    )


def _append(cache: Cache, present: Array, rows: Array, starts: Sequence[int]) -> None:
    present, rows = present.swapaxes(cache.axis, -1), rows.swapaxes(cache.axis, -1)
    count = rows.shape[-1]
    if cache.starts is None:
        present[..., present.shape[-1] - count :] = rows
        return
    for entry, start in enumerate(starts):
        present[entry, ..., start : start + count] = rows[entry]
        present[entry, ..., start + count :] = 0

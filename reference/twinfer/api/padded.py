"""Runs a padded network on a caller's arrays: gives them room, and cuts the results to length."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinfer.api.arrays import as_array, as_input
from twinfer.api.compiled import CompiledModel
from twinfer.graph.types import Array, Shape, TensorType
from twinfer.importers.lengths.padding import Cache, Formulas, Padding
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
            name: TensorInfo.of(types[name].with_shape(self._live(formulas)))
            for name, formulas in self.padding.outputs.items()
        }

    def run(self, inputs: Mapping[str, Any], spent: Collection[str] = ()) -> dict[str, Array]:
        """The outputs by name. The cache of a `spent` input may grow where it lies."""
        types = self.model.optimized.inputs
        padded = padded_inputs(self.padding, types, inputs, self.variables)
        results, outputs = self.model.run(padded), {}
        for name, formulas in self.padding.outputs.items():
            if cache := self.padding.caches.get(name):
                whole, shape = padded[cache.input], self.shapes[cache.input]
                if cache.input not in spent and np.may_share_memory(whole, inputs[cache.input]):
                    whole = _with_room(whole[_corner(shape)], whole.shape)
                rows = results[name][_corner(self._live(cache.rows))]
                outputs[name] = whole[_corner(self._live(formulas))]
                _append(cache, outputs[name], rows, results)
            else:
                whole, shape = results[name], self._live(formulas)
                outputs[name] = whole if shape == whole.shape else whole[_corner(shape)].copy()
        return outputs

    def _live(self, formulas: Formulas) -> Shape:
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


def _append(cache: Cache, present: Array, rows: Array, results: Mapping[str, Array]) -> None:
    present, rows = present.swapaxes(cache.axis, -1), rows.swapaxes(cache.axis, -1)
    count = rows.shape[-1]
    if cache.starts is None:
        present[..., present.shape[-1] - count :] = rows
        return
    for entry, start in enumerate(results[cache.starts].tolist()):
        present[entry, ..., start : start + count] = rows[entry]
        present[entry, ..., start + count :] = 0

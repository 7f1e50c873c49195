"""Resize and Upsample."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Function, Interpolation, Nearest
from twinfer.graph.ops.base import require
from twinfer.graph.types import Array
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes import resampling
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_WHOLE = (Fraction(0), Fraction(1))
_CROP = "tf_crop_and_resize"
_OTHER_MODES = (
    "align_corners",
    "asymmetric",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    _CROP,
)
_NEAREST = {
    "round_prefer_floor": Nearest.HALF_DOWN,
    "round_prefer_ceil": Nearest.HALF_UP,
    "floor": Nearest.FLOOR,
    "ceil": Nearest.CEIL,
}
_TIE = 1e-6
"""ONNX Runtime takes a coordinate this close to halfway as a tie."""
_ROUNDINGS: dict[Nearest, Callable[[Array], Array]] = {
    Nearest.HALF_DOWN: lambda at: np.ceil(at - 0.5 - _TIE),
    Nearest.HALF_UP: lambda at: np.floor(at + 0.5 + _TIE),
    Nearest.FLOOR: np.floor,
    Nearest.CEIL: np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    """One resized axis. `region` is the part of it, from 0 to 1, that a crop keeps."""

    extent: int
    size: int
    scale: Fraction
    region: tuple[Fraction, Fraction] = _WHOLE

    def coordinate(self, mode: str, output: Any, number: Callable[[Any], Any]) -> Any:
        """Where `output` lies in the source, computed in the type `number`."""
        extent, size, scale, half = map(number, (self.extent, self.size, self.scale, 0.5))
        if mode == _CROP:
            start, end = map(number, self.region)
            if size <= 1:
                return half * (start + end) * (extent - 1) + output * 0
            return start * (extent - 1) + output * (end - start) * (extent - 1) / (size - 1)
        if size <= 1 and mode in ("align_corners", "pytorch_half_pixel"):
            return output * 0
        if mode == "align_corners":
            return output * (extent - 1) / (size - 1)
        if mode == "asymmetric":
            return output / scale
        if mode == "tf_half_pixel_for_nn":
            return (output + half) / scale
        if mode == "half_pixel_symmetric":
            return extent * half * (1 - size / (scale * extent)) + (output + half) / scale - half
        return (output + half) / scale - half

    def sampling(self, mode: str, *, antialias: bool) -> ops.Sampling:
        start, second = (self.coordinate(mode, Fraction(output), Fraction) for output in (0, 1))
        stretch = 1 / self.scale if antialias and self.scale < 1 else Fraction(1)
        return ops.Sampling(self.size, second - start, start, stretch)

    def indices(self, mode: str, nearest: Nearest) -> Array:
        """The nearest neighbours in the precision that ONNX Runtime uses for `mode`."""
        outputs = np.arange(self.size, dtype="f8" if mode == "half_pixel_symmetric" else "f4")
        at = self.coordinate(mode, outputs, np.float32).astype(np.float32).astype(np.float64)
        indices = _ROUNDINGS[nearest](at).clip(0, self.extent - 1)
        outside = (mode == _CROP) & ((at < 0) | (at > self.extent - 1))
        return np.where(outside, self.extent, indices).astype(np.int64)


def resize(
    node: OnnxNode,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
) -> Value:
    if node.opset < 11:
        return upsample(node, x, scales=roi)
    chosen = [x.axis(axis) for axis in node.get("axes", range(x.rank))]
    require(len(set(chosen)) == len(chosen) > 0, f"axes {chosen} are missing or repeat")
    extents = [x.shape[axis] for axis in chosen]
    scales, sizes = (given if given and given.size else None for given in (scales, sizes))
    require((scales is None) != (sizes is None), "it needs either scales or sizes")
    if sizes is not None:
        axes = _from_sizes(node, extents, sizes.integers("sizes"))
    elif scales is not None:
        axes = _from_scales(extents, scales.array("scales").ravel().tolist())
    mode = node.choice("coordinate_transformation_mode", "half_pixel", *_OTHER_MODES)
    if mode == _CROP and roi is not None and roi.size:
        require(roi.size == 2 * len(axes), f"roi needs {2 * len(axes)} values")
        ends = [resampling.intended_ratio(end) for end in roi.array("a region").ravel().tolist()]
        axes = [
            replace(axis, region=pair) for axis, pair in zip(axes, zip(ends, ends[len(axes) :]))
        ]
    nearest = _NEAREST[node.choice("nearest_mode", *_NEAREST)]
    return _resample(node, x, dict(zip(chosen, axes)), mode, nearest)


def upsample(node: OnnxNode, x: Value, scales: Value | None = None) -> Value:
    """Upsample, and Resize at opset 10. The nearest neighbour rounds up on an axis that shrinks."""
    factors = node.get("scales") if scales is None else scales.array("scales").ravel().tolist()
    axes = list(enumerate(_from_scales(x.shape, factors)))
    if _interpolation(node) is Interpolation.NEAREST:
        shrinking = {position: axis for position, axis in axes if axis.scale < 1}
        x = _resample(node, x, shrinking, "asymmetric", Nearest.CEIL)
        axes = [(position, axis) for position, axis in axes if position not in shrinking]
    return _resample(node, x, dict(axes), "asymmetric", Nearest.FLOOR)


def _from_scales(extents: Sequence[int], scales: Sequence[float]) -> list[_Axis]:
    require(len(scales) == len(extents), f"scales needs {len(extents)} values")
    require(all(2**-64 < scale < 2**64 for scale in scales), "scales must be positive and finite")
    return [
        _Axis(extent, int(np.float32(scale) * np.float32(extent)), resampling.intended_ratio(scale))
        for extent, scale in zip(extents, scales)
    ]


def _from_sizes(node: OnnxNode, extents: Sequence[int], sizes: Sequence[int]) -> list[_Axis]:
    require(len(sizes) == len(extents), f"sizes needs {len(extents)} values")
    require(all(n > 0 or n == m for n, m in zip(sizes, extents)), "sizes must be positive")
    scales = [
        Fraction(size, extent) if extent else Fraction(1) for size, extent in zip(sizes, extents)
    ]
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return list(map(_Axis, extents, sizes, scales))
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [_Axis(n, math.floor(n * scale + Fraction(1, 2)), scale) for n in extents]


def _interpolation(node: OnnxNode) -> Interpolation:
    mode = node.choice("mode", "nearest", "linear", "bilinear", "cubic")
    return Interpolation(mode.removeprefix("bi"))


def _resample(
    node: OnnxNode, x: Value, axes: dict[int, _Axis], mode: str, nearest: Nearest
) -> Value:
    changed = {i: axis for i, axis in axes.items() if axis.scale != 1 or axis.region != _WHOLE}
    for position, axis in changed.items():
        resampling.admit_axis(x, position, axis.size)
    interpolation = _interpolation(node)
    antialias = node.get("antialias") and interpolation is not Interpolation.NEAREST
    samplings = {i: axis.sampling(mode, antialias=antialias) for i, axis in changed.items()}
    op = ops.Resize(
        tuple(map(samplings.get, range(x.rank))),
        interpolation,
        nearest,
        node.get("cubic_coeff_a", -0.75),
        bool(node.get("exclude_outside")),
        node.get("extrapolation_value", 0.0) if mode == _CROP else None,
    )
    if interpolation is not Interpolation.NEAREST:
        if x.dtype.kind == "f":
            return resampling.resize(x, op)
        return resampling.resize(x.as_float(), op).map(Function.ROUND).cast(x.dtype)
    indices = {i: axis.indices(mode, nearest) for i, axis in changed.items()}
    return resampling.resize_nearest(x, op, indices)


LOWERINGS: dict[str, Lowering] = {"Resize": resize, "Upsample": upsample}

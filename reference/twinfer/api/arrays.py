"""Turns what a caller has into the array that an input needs, or says why it cannot."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinfer.errors import BindingError
from twinfer.graph.small_types import as_held
from twinfer.graph.types import Array, Shape, TensorType


def require_input_names(inputs: Mapping[str, Any], names: Sequence[str]) -> None:
    if not isinstance(inputs, Mapping):
        raise BindingError(f"inputs are a dictionary of arrays under the names {list(names)}")
    if inputs.keys() != set(names):
        problems = [f"there is no input called {name!r}" for name in inputs if name not in names]
        problems += [f"input {name!r} is missing" for name in names if name not in inputs]
        raise BindingError(f"{'; '.join(problems)} (the model's inputs are {list(names)})")


def as_array(name: str, value: Any) -> Array:
    if type(value) is np.ndarray:
        return value
    if np.any(getattr(value, "mask", False) if isinstance(value, np.ndarray) else False):
        raise BindingError(f"input {name!r} has masked elements; give them values with .filled()")
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BindingError(f"input {name!r} is not an array: {error}") from None


def as_input(name: str, value: Any, expected: TensorType) -> Array:
    """`value` with the shape and type of `expected`, copied only if its type must change.

    Floats are rounded to the input's precision. Any other change must keep every value and its
    meaning, or `BindingError` names the cause.
    """
    array = as_held(as_array(name, value))
    if array.shape != expected.shape:
        cause = shape_advice(array.shape, expected.shape)
    elif array.dtype == expected.dtype:
        return array
    elif not (cause := _type_refusal(array, expected, is_typed=hasattr(value, "dtype"))):
        return array.astype(expected.dtype, order="C")
    given = f"{array.dtype.name}{list(array.shape)}"
    raise BindingError(f"input {name!r} must be {expected}, but it is {given}{cause}")


def shape_advice(given: Shape, expected: Shape) -> str:
    """The end of a message, if `given` looks like a common mistake for `expected`."""
    batched = (1, *given) if len(given) + 1 == len(expected) else given
    if expected and given == expected[1:]:
        return "; add the batch axis with x[None]"
    if len(batched) != len(expected) or len(expected) < 3:
        return ""
    x, last = "x" if batched is given else "x[None]", len(expected) - 1
    for has, takes, source, target in ("last", "first", last, 1), ("first", "last", 1, last):
        if expected[target] == batched[source] != batched[target]:
            names = {"first": "channels first (NCHW)", "last": "channels last (NHWC)"}
            return (
                f"; it seems to be {names[has]} while the model takes {names[takes]}, "
                f"so use np.moveaxis({x}, {source}, {target})"
            )
    return ""


def as_inputs(given: Mapping[str, Any], types: Mapping[str, TensorType]) -> dict[str, Array]:
    return {name: as_input(name, given[name], expected) for name, expected in types.items()}


def _type_refusal(array: Array, expected: TensorType, is_typed: bool) -> str:
    """The end of a message, unless the array can be cast. Lists of numbers are not typed."""
    given, wanted = array.dtype, expected.dtype
    if given.name == wanted.name or not array.size:
        return ""
    if given.kind not in "biuf":
        return ", which is not a type of real numbers"
    if wanted.kind == "b":
        return "; say which numbers are true, as in x != 0"
    if wanted.kind == "f":
        if given.kind in "iu" and is_typed:
            return "; integers may need scaling, as pixels do, so convert them yourself"
        with np.errstate(all="ignore"):
            lost = np.isinf(array.astype(wanted)) & np.isfinite(array)
        return f"; {array[lost][0]} is too large for {wanted.name}" if lost.any() else ""
    if given.kind == "f":
        return _quantizing_advice(expected) or "; round the floats yourself"
    if expected.quantization and given.itemsize == wanted.itemsize:
        return f"; the two types have different zero points{_quantizing_advice(expected)}"
    low, high, limits = int(array.min()), int(array.max()), np.iinfo(wanted)
    if low < limits.min or high > limits.max:
        return f"; its values reach from {low} to {high}, outside {limits.min} to {limits.max}"
    return ""


def _quantizing_advice(expected: TensorType) -> str:
    if not (quantization := expected.quantization):
        return ""
    formula = "round(x / scale) + zero point"
    if quantization.axis is None:
        formula = f"round(x / {quantization.scales[0]:.9g}) + ({quantization.zero_points[0]})"
    return f"; the input is quantised, so give {formula} for a real x, clipped to the type's range"

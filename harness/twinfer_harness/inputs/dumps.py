"""Brings a dump's arrays into the model's types and layouts, as far as they go."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from twinfer.errors import BindingError
from twinfer.graph.network import Network
from twinfer.graph.types import Array, DType, Shape, TensorType
from twinfer_harness.system.text import NAMES_SHOWN


@dataclass(frozen=True)
class FittedDump:
    arrays: dict[str, Array] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)
    """The names that the model lacks."""
    transposed: list[str] = field(default_factory=list)
    """Those that had their channels at the other end."""
    misshapen: dict[str, Shape] = field(default_factory=dict)
    """Those whose shape is not the model's in any layout. They are not among the arrays."""


def fit_dump(network: Network, dump: Mapping[str, Array]) -> FittedDump:
    """`network` has every tensor as an output. Raises `BindingError` for a wrong type."""
    fitted, faults = FittedDump(), []
    for name, array in dump.items():
        if name not in network.outputs:
            fitted.unknown.append(name)
            continue
        declared = network.types[network.outputs[name]]
        typed = _as_type(array, declared.dtype)
        if typed is None:
            given = TensorType(array.shape, array.dtype)
            are_floats = array.dtype.kind == declared.dtype.kind == "f"
            hint = "; converting it would round, so cast it yourself" if are_floats else ""
            faults.append(f"{name!r} is {given}, not {declared}{hint}")
        elif typed.shape == declared.shape:
            fitted.arrays[name] = typed
        elif (moved := _in_other_layout(typed, declared.shape)) is not None:
            fitted.arrays[name] = moved
            fitted.transposed.append(name)
        else:
            fitted.misshapen[name] = array.shape
    if len(faults) > NAMES_SHOWN:
        faults[NAMES_SHOWN:] = [f"{len(faults) - NAMES_SHOWN} more have a wrong type"]
    if faults:
        raise BindingError("\n  ".join(faults))
    return fitted


def _as_type(array: Array, dtype: DType) -> Array | None:
    """Floats of another width are taken if that changes none of them."""
    if array.dtype == dtype:
        return array
    if not all(each.kind == "f" or each == ml_dtypes.bfloat16 for each in (array.dtype, dtype)):
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        is_equal = np.array_equal(converted.astype(float), array.astype(float), equal_nan=True)
    return converted if is_equal else None


def _in_other_layout(array: Array, shape: Shape) -> Array | None:
    if array.ndim < 4:
        return None  # With one spatial axis, it would be any swap of rows and columns.
    moved = (np.moveaxis(array, -1, 1), np.moveaxis(array, 1, -1))
    return next((each for each in moved if each.shape == shape), None)

"""Plain values as JSON: numbers, text, containers, and twinfer's own records and enumerations.

Reading builds nothing else, and imports no module that the data names.
"""

import dataclasses
import enum
import functools
import json
import operator
import sys
from typing import Any

import numpy as np

from twinfer.errors import TwinferError

_PACKAGES = ("twinfer", "twinfer_accel")
_COMPARISONS = {"lt": operator.lt, "ge": operator.ge, "ne": operator.ne}
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "frozenset": frozenset, "dict": dict}
_LONG_TEXT = 64
"""A longer text, such as a kernel that many steps use, is written once."""


def encode(value: Any) -> bytes:
    """Two lines: the long texts, and the value. Raises `TypeError` if that is not plain."""
    texts: dict[str, int] = {}
    plain = _plain(value, texts)
    return "\n".join(json.dumps(x, separators=(",", ":")) for x in ([*texts], plain)).encode()


def decode(data: bytes) -> Any:
    """Raises `ValueError` if `encode` did not make this."""
    first, _, second = data.partition(b"\n")
    builders = _CONTAINERS | {"text": json.loads(first).__getitem__, "dtype": np.dtype}
    builders["comparison"] = _COMPARISONS.__getitem__

    def build(entry: dict[str, Any]) -> Any:
        ((kind, parts),) = entry.items()
        if kind in builders:
            return builders[kind](parts)
        return _record_class(kind)(*parts)

    try:
        return json.loads(second, object_hook=build)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"this is no encoded value: {error!r}") from None


def _plain(value: Any, texts: dict[str, int]) -> Any:
    kind = type(value)
    if kind is str and len(value) > _LONG_TEXT:
        return {"text": texts.setdefault(value, len(texts))}
    if value is None or kind in (str, bool, int, float):
        return value
    if kind is list:
        return [_plain(part, texts) for part in value]
    if kind in _CONTAINERS.values():
        parts = map(list, value.items()) if kind is dict else value
        return {kind.__name__: [_plain(part, texts) for part in parts]}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if value in _COMPARISONS.values():
        return {"comparison": value.__name__}
    return {f"{kind.__module__}:{kind.__name__}": _plain(_arguments(value), texts)}


def _arguments(value: Any) -> list[Any]:
    """What its class makes an equal value from."""
    if not _is_record(type(value)):
        raise TypeError(f"a {type(value).__name__} is not a plain value")
    if isinstance(value, enum.Enum):
        return [value.value]
    if isinstance(value, TwinferError):
        return list(value.args)
    if isinstance(value, tuple):
        return list(value)
    return [getattr(value, field.name) for field in dataclasses.fields(value)]


def _is_record(kind: Any) -> bool:
    is_ours = isinstance(kind, type) and kind.__module__.partition(".")[0] in _PACKAGES
    return is_ours and (
        dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum | TwinferError | tuple)
    )


@functools.cache
def _record_class(spelling: str) -> Any:
    module, _, name = spelling.partition(":")
    kind = vars(sys.modules[module])[name]
    if not _is_record(kind):
        raise TypeError(f"{spelling} is not a record")
    return kind

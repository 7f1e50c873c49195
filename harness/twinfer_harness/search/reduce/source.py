"""Values as Python source. Text only ever appears in string literals."""

import dataclasses
import enum
import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array

_WIDTH = 100
_INDENT = "    "
_TEXT_WIDTH = 64


@dataclass(frozen=True)
class Bracketed:
    """On one line if it fits, and otherwise with a line for each item."""

    opening: str
    items: tuple["Source", ...]
    separator: str = ","

    def __str__(self) -> str:
        is_tuple = self.separator and self.opening[-2:] in ("(", "=(")
        inside = f"{self.separator} ".join(map(str, self.items))
        return f"{self.opening}{inside}{',' if is_tuple and len(self.items) == 1 else ''})"


Source: TypeAlias = Bracketed | str


def prefixed(prefix: str, source: Source) -> Source:
    if isinstance(source, str):
        return prefix + source
    return dataclasses.replace(source, opening=prefix + source.opening)


def call(function: str, *arguments: Source, **keywords: object) -> Source:
    """The arguments are source, and the keywords are values, left out where they are None."""
    named = (prefixed(f"{key}=", literal(x)) for key, x in keywords.items() if x is not None)
    return Bracketed(f"{function}(", (*arguments, *named))


def lines(source: Source, depth: int = 1, end: str = "") -> Iterator[str]:
    indent = _INDENT * depth
    if isinstance(source, str) or (source.separator and len(f"{indent}{source}{end}") <= _WIDTH):
        yield f"{indent}{source}{end}"
        return
    yield indent + source.opening
    for item in source.items:
        yield from lines(item, depth + 1, source.separator)
    yield f"{indent}){end}"


def literal(value: object) -> Source:
    match value:
        case enum.Enum():
            return f"{_public_name(type(value))}.{value.name}"
        case np.dtype():
            return f'np.dtype("{value.name}")'
        case np.generic():
            return literal(value.item())
        case str():
            return _text(value)
        case float() if not math.isfinite(value):
            sign = "-" if math.copysign(1, value) < 0 else ""
            return f"{sign}np.{abs(value)}"
        case None | int() | float() | Fraction():
            return repr(value)
        case tuple() | list():
            return Bracketed("(", tuple(map(literal, value)))
    assert dataclasses.is_dataclass(value), value
    values = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    given = [(field, x) for field, x in values if x is not field.default]
    required = (literal(x) for field, x in given if field.default is dataclasses.MISSING)
    optional = {f.name: x for f, x in given if f.default not in (dataclasses.MISSING, x)}
    return call(_public_name(type(value)), *required, **optional)


def array_lines(variable: str, array: Array) -> list[str]:
    """An assignment that makes `array` again, to the bit."""
    words, ending = list(map(_number, array.flat)), f'"{array.dtype.name}")'
    if array.dtype.kind == "f":
        parsed = np.array([float(word.replace("np.", "")) for word in words], array.dtype)
        if parsed.tobytes() != array.tobytes():
            bits = array.view(f"u{array.itemsize}")
            words, ending = [hex(x) for x in bits.flat], f'"{bits.dtype.name}").view({ending}'
    if array.ndim != 1:
        ending += f".reshape({', '.join(map(str, array.shape)) or '()'})"
    start, numbers = f"{_INDENT}{variable} = np.array([", ", ".join(words)
    if len(line := f"{start}{numbers}], {ending}") <= _WIDTH:
        return [line]
    rows = textwrap.wrap(f"{numbers},", _WIDTH - 2 * len(_INDENT), break_on_hyphens=False)
    return [start, *(2 * _INDENT + row for row in rows), f"{_INDENT}], {ending}  # fmt: skip"]


def _number(value: np.generic) -> str:
    is_special = isinstance(value, np.floating) and not np.isfinite(value)
    return str(literal(value) if is_special else value).replace("e+", "e")


def _public_name(kind: type) -> str:
    return f"{'ops' if kind.__name__ in ops.__all__ else 'twinfer'}.{kind.__name__}"


def _text(text: str) -> Source:
    pieces = [""]
    for character in text:
        if len(ascii(pieces[-1] + character)) > _TEXT_WIDTH:
            pieces.append("")
        pieces[-1] += character
    quoted = tuple(map(_quoted, pieces))
    return Bracketed("(", quoted, separator="") if len(quoted) > 1 else quoted[0]


def _quoted(text: str) -> str:
    return ascii(text) if '"' in text else f'"{ascii(text)[1:-1]}"'

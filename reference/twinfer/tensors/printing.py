"""Tensors as text."""

import enum
import math
from dataclasses import dataclass

from twinfer.errors import ArgumentError
from twinfer.graph.types import Array


class PrintRegion(enum.Enum):
    VALID = "valid"
    UNPADDED = "unpadded"
    FULL = "full"


@dataclass(frozen=True)
class IOFormatInfo:
    region: PrintRegion = PrintRegion.VALID
    precision: int = 6
    """Significant digits of a float."""
    align_columns: bool = True
    element_delimiter: str = " "
    row_delimiter: str = "\n"

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "region", PrintRegion(self.region))
        except ValueError:
            raise ArgumentError(f"a region is valid, unpadded or full: {self.region!r}") from None
        if self.precision < 0:
            raise ArgumentError(f"the precision is negative: {self.precision}")


def format_elements(elements: Array, style: IOFormatInfo) -> str:
    """Row by row, with an extra row delimiter after each plane."""
    *outer, height, width = (1,) * (2 - elements.ndim) + elements.shape
    spec = f".{style.precision}g" if elements.dtype.kind == "f" else "d"
    planes = [
        [[format(value, spec) for value in row] for row in plane]
        for plane in elements.reshape(math.prod(outer), height, width).tolist()
    ]
    cells = (cell for plane in planes for row in plane for cell in row)
    column = max(map(len, cells), default=0) if style.align_columns else 0
    lines = []
    for plane in planes:
        lines += [style.element_delimiter.join(cell.rjust(column) for cell in row) for row in plane]
        lines.append("")
    return "".join(line + style.row_delimiter for line in lines)

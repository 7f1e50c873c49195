"""Weights that are kept as a few bits each."""

from dataclasses import dataclass

import numpy as np

from twinfer.graph.ops.base import Op, require
from twinfer.graph.types import TensorType


@dataclass(frozen=True)
class Dequantize(Op):
    """The float32 matrix (code − zero point) × scale, of `depth` rows. An import never folds it.

    Operands: codes, scales and optional zero points. Each byte of the codes holds 8 / `bits`
    neighbouring rows, the first in its low bits. A row of scales and of zero points serves `block`
    rows. Zero points are uint8 or float32, and without them each is 2^(bits − 1).
    """

    bits: int
    block: int
    depth: int
    arity = (2, 3)

    @property
    def codes_per_byte(self) -> int:
        return 8 // self.bits

    def _infer(self, codes: TensorType, scales: TensorType, *zeros: TensorType) -> TensorType:
        require(self.bits in (2, 4, 8), f"a code has 2, 4 or 8 bits, not {self.bits}")
        require(self.block > 0 and self.depth > 0, "the block and the depth must be positive")
        rows, blocks = -(-self.depth // self.codes_per_byte), -(-self.depth // self.block)
        fits = codes.dtype == np.uint8 and codes.rank == 2 and codes.shape[0] == rows
        require(fits, f"the codes must be {rows} rows of uint8, not {codes}")
        shape = (blocks, codes.shape[1])
        fits = scales.dtype == np.float32 and scales.shape == shape
        require(fits, f"the scales must be float32{list(shape)}, not {scales}")
        for zero in zeros:
            fits = zero.dtype in (np.uint8, np.float32) and zero.shape == shape
            require(fits, f"the zero points {zero} do not fit the scales {scales}")
        return TensorType((self.depth, codes.shape[1]), scales.dtype)

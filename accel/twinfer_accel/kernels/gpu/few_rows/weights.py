"""Weights as 32-bit words, each of which holds neighbouring terms of one column."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import BFLOAT16, Array
from twinfer_accel.kernels.code import Code, lanes_of
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.multipliers import WORD, as_narrow
from twinfer_accel.kernels.gpu.tiles import LANES
from twinfer_accel.kernels.scalars import FLOAT

_FRACTION_BITS = 23


class Format(ABC):
    """A *run* is the words that an item loads at once, and then any `factors` that they share."""

    name: str
    per_word: int
    factors = 0

    def has_runs_of(self, words: int) -> bool:
        return words * self.per_word % LANES == 0

    @abstractmethod
    def runs(self, member: int, words: int) -> Array:
        """One sibling's weights as [runs, words and factors, columns]."""

    @abstractmethod
    def terms(self, code: Code, word: str, factors: Sequence[str]) -> Iterator[str]:
        """For each term in a vector of words, an expression for its weights."""


class Floats(Format):
    def __init__(self, matrices: Sequence[Array]) -> None:
        self._matrices = matrices
        self.per_word = WORD.itemsize // matrices[0].itemsize
        self.name = f"{8 * matrices[0].itemsize}-bit"

    def runs(self, member: int, words: int) -> Array:
        bits = self._matrices[member].view(f"u{WORD.itemsize // self.per_word}")
        return _in_words(bits, words)

    def terms(self, code: Code, word: str, factors: Sequence[str]) -> Iterator[str]:
        if self.per_word == 1:
            yield f"as_float4({word})"
        elif self._matrices[0].dtype == BFLOAT16:
            yield from (f"as_float4({word} << 16)", f"as_float4({word} & 0xFFFF0000u)")
        else:
            pairs = code.let(FLOAT, 2 * LANES, f"vload_half8(0, (half *)&{word})")
            yield from (f"{pairs}.even", f"{pairs}.odd")


class Codes(Format):
    """The operands of each sibling's `Dequantize`. A weight is rounded as that defines."""

    def __init__(self, op: ops.Dequantize, operands: Sequence[Sequence[Array]]) -> None:
        self._op, self._operands = op, operands
        self.per_word, self.factors = 8 * WORD.itemsize // op.bits, len(operands[0]) - 1
        self.name = f"{op.bits}-bit/{op.block}" + "+zeros" * (self.factors - 1)

    def has_runs_of(self, words: int) -> bool:
        return self._op.block % (words * self.per_word) == 0

    def runs(self, member: int, words: int) -> Array:
        codes, *factors = self._operands[member]
        packed = _in_words(codes, words)
        blocks = np.arange(len(packed)) * (words * self.per_word) // self._op.block
        shared = (x.astype(FLOAT).view(WORD)[blocks, np.newaxis] for x in factors)
        return np.concatenate([packed, *shared], axis=1)

    def terms(self, code: Code, word: str, factors: Sequence[str]) -> Iterator[str]:
        """A code within the fraction of a power of two is a float without any conversion."""
        bits, (scale, *zeros) = self._op.bits, factors
        for place in range(0, 8 * WORD.itemsize, bits):
            shift, low = place // 16 * 16, place % 16
            power = 2 ** (_FRACTION_BITS - low)
            mask, exponent = 2**bits - 1 << low, np.float32(power).view(WORD)
            raised = _with_exponent(code, f"{word} >> {shift}", mask, int(exponent))
            if zeros:
                steps = f"{raised} - {power}.0f - as_float4({zeros[0]})"
            else:
                steps = f"{raised} - {power + 2 ** (bits - 1)}.0f"
            yield f"({steps}) * as_float4({scale})"


def _with_exponent(code: Code, words: str, mask: int, exponent: int) -> str:
    if ptx.LOGIC not in code.target.features:
        return f"as_float4({words} & {mask:#X}u | {exponent:#X}u)"
    code.helper(ptx.DEFINITIONS[ptx.LOGIC])
    lanes = lanes_of(f"({words})", LANES)
    joined = ", ".join(f"and_then_or({lane}, {mask:#X}u, {exponent:#X}u)" for lane in lanes)
    return f"as_float4((uint4)({joined}))"


def _in_words(parts: Array, words: int) -> Array:
    """Unsigned [rows, columns] as [runs, words, columns], the first row in the lowest bits."""
    count = WORD.itemsize // parts.itemsize
    if missing := -len(parts) % (words * count):
        parts = np.pad(parts, ((0, missing), (0, 0)))
    packed = parts[::count].astype(WORD)
    for place in range(1, count):
        packed |= parts[place::count].astype(WORD) << 8 * parts.itemsize * place
    return packed.reshape(-1, words, parts.shape[1])


def format_of(members: Sequence[Contraction]) -> Format:
    """Floats are kept in 16 bits if that changes none."""
    makers = [maker for member in members if (maker := member.kernel.maker(member.w))]
    if makers:
        op, constant = makers[0].op, members[0].kernel.constant
        assert isinstance(op, ops.Dequantize)
        return Codes(op, [[np.asarray(constant(x)) for x in maker.sources] for maker in makers])
    given = [x.matrices(x.weights)[0] for x in members if x.weights is not None]
    narrow = [y for x in given if (y := as_narrow(x, members[0].kernel.narrow)) is not None]
    return Floats(narrow if len(narrow) == len(given) else [x.astype(FLOAT) for x in given])

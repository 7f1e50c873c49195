"""Attention's two products. A warp holds the left factor and the sums of its 16 queries.

The kernel names the arrays: `queries` times the keys give `products`, and `highs` and `lows` times
the values go to `sums`. A group is 16 keys.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from twinfer_accel.kernels.code import Code
from twinfer_accel.kernels.gpu.attention.blocks import Lines
from twinfer_accel.kernels.gpu.hopper import fragments
from twinfer_accel.kernels.gpu.hopper.instructions import CHUNKS
from twinfer_accel.kernels.gpu.multipliers import WORD
from twinfer_accel.kernels.gpu.tiles import FRAGMENT, LANES
from twinfer_accel.kernels.index import Index, unflatten


@contextmanager
def unrolled(code: Code, stem: str, count: int) -> Iterator[Index]:
    with code.block(), code.loop(stem, count, unroll=count) as index:
        yield index


class Products(ABC):
    def __init__(self, code: Code, pool: str, lane: Index) -> None:
        self._code, self._pool, self._lane = code, pool, lane

    @abstractmethod
    def barrier(self) -> None:
        """Let all items multiply what each has copied."""

    @abstractmethod
    def with_keys(self, keys: Lines, groups: int) -> None: ...

    @abstractmethod
    def with_values(self, values: Lines, groups: int) -> None: ...


class ByWarps(Products):
    def barrier(self) -> None:
        self._code.barrier()

    def with_keys(self, keys: Lines, groups: int) -> None:
        code, (eight, half, line) = self._code, unflatten(self._lane, (2, 2, 8))
        with unrolled(code, "group", groups) as group, unrolled(code, "step", keys.steps) as step:
            at = keys.at(group * FRAGMENT + eight * 8 + line, step * 2 + half)
            right = code.let(WORD, LANES, f"left_fragments({self._pool} + ({at}))")
            for i, part in enumerate(("lo", "hi")):
                self._add(f"products[{group * 2 + i}]", f"queries[{step}]", f"{right}.{part}")

    def with_values(self, values: Lines, groups: int) -> None:
        code, (half, line) = self._code, divmod(self._lane, FRAGMENT)
        with unrolled(code, "group", groups) as group, unrolled(code, "pair", values.steps) as pair:
            at = values.at(group * FRAGMENT + line, pair * 2 + half)
            right = code.let(WORD, LANES, f"right_fragments({self._pool} + ({at}))")
            for left, (i, part) in itertools.product(("lows", "highs"), enumerate(("lo", "hi"))):
                self._add(f"sums[{pair * 2 + i}]", f"{left}[{group}]", f"{right}.{part}")

    def _add(self, total: str, left: str, right: str) -> None:
        self._code.line(f"{total} = multiply_fragments({left}, {right}, {total});")


class ByWarpgroups(Products):
    """Four warps share each read of the keys and values."""

    def barrier(self) -> None:
        self._code.helper(fragments.ORDERING)
        self._code.line("SHOW_LINES();")
        self._code.barrier()

    def with_keys(self, keys: Lines, groups: int) -> None:
        with self._adding_to("products", groups, lines_are_terms=False) as multiply:
            for step in range(keys.steps):
                plane, chunk = divmod(2 * step, CHUNKS)
                right = f"{self._pool}, {keys.start + plane * keys.plane + chunk}, {keys.plane}"
                self._code.line(f"{multiply}(products, queries[{step}], {right});")

    def with_values(self, values: Lines, groups: int) -> None:
        for left, group in itertools.product(("lows", "highs"), range(groups)):
            self._code.line(f"{left}[{group}] = as_uint4(pinned(as_float4({left}[{group}])));")
        with self._adding_to("sums", values.steps, lines_are_terms=True) as multiply:
            for group, left in itertools.product(range(groups), ("lows", "highs")):
                right = f"{self._pool}, {values.start + group * FRAGMENT * CHUNKS}, {values.plane}"
                self._code.line(f"{multiply}(sums, {left}[{group}], {right});")

    @contextmanager
    def _adding_to(self, sums: str, pairs: int, lines_are_terms: bool) -> Iterator[str]:
        """Gives the name of the function that multiplies, and waits for its calls."""
        code = self._code
        code.helper(fragments.multiplier(pairs * FRAGMENT, lines_are_terms))
        self._pin(sums, 2 * pairs)
        code.line("START_FRAGMENTS();")
        yield fragments.name(pairs * FRAGMENT, lines_are_terms)
        code.line("AWAIT_FRAGMENTS();")
        self._pin(sums, 2 * pairs)

    def _pin(self, sums: str, count: int) -> None:
        with unrolled(self._code, "i", count) as i:
            self._code.line(f"{sums}[{i}] = pinned({sums}[{i}]);")

"""Writes one kernel: its statements, arguments, packed constants and launch size."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twinfer.graph.types import Array, DType
from twinfer_accel.host_memory import aligned_bytes
from twinfer_accel.kernels.index import Index, Variable, ceil_div
from twinfer_accel.kernels.scalars import FLOAT, HALF, c_type
from twinfer_accel.kernels.target import Target

_CONSTANT_ALIGNMENT = 64

_WIDEN = """\
static inline __attribute__((always_inline)) {f} widen_{f}({u} bits)
{{
    {u} magnitude = (bits & 0x7FFF) << 13;
    {u} finite = as_{u}(as_{f}(magnitude) * 0x1p112f);
    magnitude = magnitude < 0x0F800000 ? finite : magnitude | 0x70000000;
    return as_{f}(magnitude | (bits & 0x8000) << 16);
}}"""


@dataclass(frozen=True)
class Address:
    pointer: str
    offset: Index
    dtype: DType

    def __add__(self, elements: Index | int) -> "Address":
        return Address(self.pointer, self.offset + elements, self.dtype)

    def __str__(self) -> str:
        return f"{self.pointer} + ({self.offset})"


@dataclass(frozen=True)
class Kernel:
    """Its arguments are the packed constants, if any, and then `tensors`.

    On a GPU a tensor is a buffer and an offset in elements. On a CPU each is an address.
    """

    title: str
    signature_and_body: str
    helpers: tuple[str, ...]
    tensors: tuple[int, ...]
    items: int
    group_size: int
    local_bytes: int

    @cached_property
    def name(self) -> str:
        """Equal code has one name, whichever tensors and weights it is used with."""
        text = f"{self.group_size}{self.signature_and_body}"
        return "k" + hashlib.sha256(text.encode()).hexdigest()[:16]


class Code:
    """The PoCL wheel does not inline built-in functions, not even `vload` or `fma`.

    So for a CPU the hot operations are spelled without them, in Clang's dialect.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.items, self.group_size, self._local_bytes = 1, 1, 0
        self._lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()
        self._prologue: list[str] = []
        self._helpers: dict[str, None] = {}
        self._parameters: dict[int, tuple[str, str]] = {}
        self._constants: list[tuple[int, Array]] = []
        self._constant_bytes = 0

    def finish(self, title: str) -> tuple[Kernel, Array]:
        """The kernel and the bytes of its constants."""
        packed = aligned_bytes(self._constant_bytes)
        for start, array in self._constants:
            packed[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        pointers = [("__global const uchar *", "constants")] * bool(self._constants)
        pointers += self._parameters.values()
        if self.target.is_cpu:
            signature = "__global const ulong *addresses, const int item"
            head = [f"{c}{name} = ({c})addresses[{i}];" for i, (c, name) in enumerate(pointers)]
        else:
            tensors = [name for _, name in self._parameters.values()]
            offsets = {name: f", ulong {name}_at" for name in tensors}
            signature = ",\n    ".join(f"{c}{name}{offsets.get(name, '')}" for c, name in pointers)
            head = [f"{name} += {name}_at;" for name in tensors]
        body = "\n".join([*(f"    {line}" for line in (*head, *self._prologue)), *self._lines])
        launch = (self.items, self.group_size, self._local_bytes)
        text = f"(\n    {signature})\n{{\n{body}\n}}"
        return Kernel(title, text, tuple(self._helpers), tuple(self._parameters), *launch), packed

    def parameter(self, tensor: int, dtype: DType, written: bool) -> Address:
        """The address of the first element of a tensor."""
        name = self.name("out" if written else "in")
        qualifier = "" if written else "const "
        self._parameters[tensor] = f"__global {qualifier}{c_type(dtype)} *", name
        return Address(name, Index(), dtype)

    def constant(self, array: Array) -> Address:
        """The address of a dense copy of `array`."""
        name, start = self.name("table"), self._constant_bytes
        pointer = f"__global const {c_type(array.dtype)} *"
        self._prologue.append(f"{pointer}{name} = ({pointer})(constants + {start});")
        self._constants.append((start, array))
        self._constant_bytes += (array.nbytes // _CONSTANT_ALIGNMENT + 1) * _CONSTANT_ALIGNMENT
        return Address(name, Index(), array.dtype)

    def local_array(self, dtype: DType, count: int) -> Address:
        name = self.name("shared")
        self._prologue.append(f"__local {c_type(dtype)} {name}[{count}];")
        self._local_bytes += count * dtype.itemsize
        return Address(name, Index(), dtype)

    def helper(self, definition: str) -> None:
        self._helpers[definition] = None

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def barrier(self) -> None:
        self.line("barrier(CLK_LOCAL_MEM_FENCE);")

    def let(self, dtype: DType, width: int, expression: str, stem: str = "v") -> str:
        name = self.name(stem)
        self.line(f"{c_type(dtype, width)} {name} = {expression};")
        return name

    def variable(self, stem: str, expression: Index | str, extent: int) -> Variable:
        """Name an integer that is known to lie in [0, extent)."""
        name = self.name(stem)
        self.line(f"const int {name} = {expression};")
        return Variable(name, extent)

    def index(self, stem: str, expression: Index | str, extent: int) -> Index:
        return Index.of(self.variable(stem, expression, extent)) if extent > 1 else Index()

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def when(self, conditions: Sequence[str]) -> Iterator[None]:
        if conditions:
            with self.block(f"if ({' && '.join(conditions)})"):
                yield
        else:
            yield

    @contextmanager
    def loop(self, stem: str, count: int, unroll: int | None = None) -> Iterator[Index]:
        """A loop from 0. `unroll` is a factor, which 1 forbids and None leaves to the compiler."""
        if count == 1:
            yield Index()
            return
        name = self.name(stem)
        if unroll is not None and count:
            self.line(f"#pragma unroll {min(unroll, count)}")
        with self.block(f"for (int {name} = 0; {name} < {count}; {name}++)"):
            yield Index.of(Variable(name, max(count, 1)))

    @contextmanager
    def loops(self, stem: str, counts: Sequence[int]) -> Iterator[tuple[Index, ...]]:
        if not counts:
            yield ()
            return
        with self.loop(stem, counts[0]) as first, self.loops(stem, counts[1:]) as rest:
            yield (first, *rest)

    def work_item(self, count: int, group_size: int = 1) -> Index:
        """Launch `count` independent items, and return this one's number."""
        if self.target.is_cpu:
            self.items = count
            return self.index("item", "item", count)
        self.group_size = min(group_size, self.target.max_group)
        self.items = ceil_div(count, self.group_size) * self.group_size
        if self.items > count:
            self.line(f"if (get_global_id(0) >= {count}) return;")
        return self.index("item", "get_global_id(0)", count)

    def work_group(self, count: int, group_size: int) -> tuple[Index, Index]:
        """Launch `count` groups, and return this one's number and this item's within it."""
        self.group_size, self.items = group_size, count * group_size
        group = self.index("group", "get_group_id(0)", count)
        return group, self.index("thread", "get_local_id(0)", group_size)

    def load(self, address: Address, width: int) -> str:
        """An expression for `width` elements in a row. Half comes out as float."""
        pointer, offset, dtype = address.pointer, address.offset, address.dtype
        if dtype == HALF and self.target.is_cpu:
            bits = Address(f"((__global const ushort *){pointer})", offset, np.dtype("uint16"))
            vector, unsigned = c_type(FLOAT, width), np.dtype("uint32")
            self.helper(_WIDEN.format(f=vector, u=c_type(unsigned, width)))
            wide = self.convert(self.load(bits, width), bits.dtype, unsigned, width)
            return f"widen_{vector}({wide})"
        if dtype == HALF:
            return f"vload_half{_suffix(width)}(0, {address})"
        if width == 1:
            return f"{pointer}[{offset}]"
        if self.target.is_cpu:
            return f"*(__global const {self._unaligned(dtype, width)} *)({address})"
        return f"vload{width}(0, {address})"

    def store(self, address: Address, width: int, value: str) -> None:
        if address.dtype == HALF:
            self.line(f"vstore_half{_suffix(width)}_rte({value}, 0, {address});")
        elif width == 1:
            self.line(f"{address.pointer}[{address.offset}] = {value};")
        elif self.target.is_cpu:
            self.line(
                f"*(__global {self._unaligned(address.dtype, width)} *)({address}) = {value};"
            )
        else:
            self.line(f"vstore{width}({value}, 0, {address});")

    def round_to_half(self, value: str, width: int) -> str:
        bits, suffix = self.name("bits"), _suffix(width)
        self.line(f"ushort {bits}[{width}];")
        self.line(f"vstore_half{suffix}_rte({value}, 0, (half *){bits});")
        return self.let(FLOAT, width, f"vload_half{suffix}(0, (half *){bits})")

    def convert(self, value: str, source: DType, dtype: DType, width: int) -> str:
        """As a C cast would, in every lane."""
        vector = c_type(dtype, width)
        if c_type(source, width) == vector:
            return value
        if width == 1:
            return f"({vector})({value})"
        if self.target.is_cpu:
            return f"__builtin_convertvector({value}, {vector})"
        return f"convert_{vector}({value})"

    def accumulate(self, total: str, a: str, b: str, dtype: DType) -> None:
        if dtype.kind == "f" and not self.target.is_cpu:
            self.line(f"{total} = fma({a}, {b}, {total});")
        else:
            self.line(f"{total} += {a} * {b};")

    def _unaligned(self, dtype: DType, width: int) -> str:
        vector = c_type(dtype, width)
        self.helper(f"typedef {vector} {vector}_u __attribute__((aligned({dtype.itemsize})));")
        return f"{vector}_u"


def splat(value: str, dtype: DType, width: int) -> str:
    return value if width == 1 else f"({c_type(dtype, width)})({value})"


def _suffix(width: int) -> str:
    return str(width) if width > 1 else ""

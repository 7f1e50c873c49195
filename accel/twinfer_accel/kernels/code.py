"""Writes one kernel: its statements, arguments, packed constants and launch size."""

import hashlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from twinfer.errors import DeviceError, OperandError
from twinfer.graph.types import Array, DType
from twinfer_accel.host_memory import aligned_bytes
from twinfer_accel.kernels.gpu import vectors
from twinfer_accel.kernels.index import Index, Point, Variable, ceil_div
from twinfer_accel.kernels.scalars import c_type, literal, swizzle
from twinfer_accel.kernels.target import Target

_CONSTANT_ALIGNMENT = 64
_LINE = 128
"""Bytes in a line of a GPU's cache."""

_LOCAL_ARRAY = """\
// `start` is its place among the group's arrays, in bytes.
#define LOCAL_ARRAY(type, name, count, alignment, start) \\
    __local type name[count] __attribute__((aligned(alignment)))"""


@dataclass(frozen=True)
class Address:
    pointer: str
    offset: Index
    dtype: DType

    def __add__(self, elements: Index | int) -> "Address":
        return Address(self.pointer, self.offset + elements, self.dtype)

    def __str__(self) -> str:
        return f"{self.pointer} + ({self.offset})"


_Store = Callable[[], None]
_Schedule = TypeVar("_Schedule", bound=tuple[int, ...])


class Choice(NamedTuple):
    """The schedule that a kernel has, and those that it might have had, the likeliest first."""

    key: str
    chosen: tuple[int, ...]
    ranked: Callable[[], Sequence[tuple[int, ...]]]


@dataclass(frozen=True)
class Kernel:
    """One kernel's source, and what a launch must know.

    Its arguments are the packed constants, scratch, workspace and status, if it has them, and then
    `tensors`. On a GPU each from the workspace on is a buffer and an offset in elements. On a CPU
    each argument is an address.
    """

    title: str
    signature_and_body: str
    helpers: tuple[str, ...]
    tensors: tuple[int, ...]
    items: int
    group_size: int
    local_bytes: int
    scratch_bytes: int = 0
    """Device memory of its own, zero at first, in which its groups meet."""
    workspace_bytes: int = 0
    """Device memory that keeps its contents only until the step ends."""
    aligned: tuple[int, ...] = ()
    """For each argument with an offset, the bytes of which its address must be a multiple."""
    choice: Choice | None = None
    first_item: int = 0
    errors: tuple[OperandError, ...] = ()
    """What each byte of its status means when the kernel has set it."""
    constant_bytes: int = 0
    ring_bytes: int = 0
    """Local memory beyond what OpenCL grants, which its warpgroups share."""
    registers: int = 0
    """The fewest that an item can do with, if its schedule knows."""

    @property
    def groups(self) -> int:
        return self.items // self.group_size

    def unaligned(self) -> "Kernel":
        """A slower kernel with the same results, for tensors that start anywhere."""
        text = f" /* unaligned */ {self.signature_and_body}"
        return replace(self, signature_and_body=text, helpers=(vectors.UNALIGNED, *self.helpers))

    @cached_property
    def name(self) -> str:
        """Equal code has one name, whichever tensors and weights it is used with."""
        text = f"{self.group_size}{self.signature_and_body}"
        return "k" + hashlib.sha256(text.encode()).hexdigest()[:16]


class Code:
    """The source of one kernel, as it is written.

    The PoCL wheel does not inline built-in functions, not even `vload` or `fma`.

    So for a CPU the hot operations are spelled without them, in Clang's dialect.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.items, self.group_size, self._local_bytes = 1, 1, 0
        self.ring_bytes = self.registers = 0
        self._lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()
        self._prologue: list[str] = []
        self._put_off: tuple[int, list[_Store]] | None = None
        self._closing: list[str] = []
        self._errors: dict[str, OperandError] = {}
        self._accumulators: dict[object, str] = {}
        self._helpers: dict[str, None] = {}
        self._parameters: dict[int, tuple[str, str]] = {}
        self._constants: list[tuple[int, Array]] = []
        self._constant_bytes = self._scratch_bytes = self._workspace_bytes = 0
        self._choice: Choice | None = None
        self._multiples: dict[str, int] = {}
        """What divides each integer variable, and each global pointer's address."""
        self.may_alias = True
        """Unless a result may overwrite an operand, a GPU can start later loads before a store."""

    def finish(self, title: str) -> tuple[Kernel, Array]:
        """The kernel and the bytes of its constants."""
        packed = aligned_bytes(self._constant_bytes)
        for start, array in self._constants:
            packed[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        placed = list(self._parameters.values())
        if self._errors:
            placed.insert(0, ("__global uchar *", "status"))
        if self._workspace_bytes:
            placed.insert(0, ("__global uchar *", "workspace"))
        signature, unpacking = self._arguments(placed)
        lines = [f"    {line}" for line in (*unpacking, *self._prologue)]
        lines += self._lines
        lines += [f"    {line}" for line in self._closing]
        body = "\n".join(lines)
        kernel = Kernel(
            title=title,
            signature_and_body=f"(\n    {signature})\n{{\n{body}\n}}",
            helpers=tuple(self._helpers),
            tensors=tuple(self._parameters),
            items=self.items,
            group_size=self.group_size,
            local_bytes=self._local_bytes,
            scratch_bytes=self._scratch_bytes,
            workspace_bytes=self._workspace_bytes,
            aligned=tuple(self._multiples.get(name, 1) for _, name in placed),
            choice=self._choice,
            errors=tuple(self._errors.values()),
            constant_bytes=self._constant_bytes,
            ring_bytes=self.ring_bytes,
            registers=self.registers,
        )
        return kernel, packed

    def _arguments(self, placed: Sequence[tuple[str, str]]) -> tuple[str, list[str]]:
        """The signature, and the statements that turn its arguments into named pointers.

        `placed` has the type and name of each pointer that may start anywhere in its buffer.
        """
        own = []
        if self._constants:
            own.append(("__global const uchar *", "constants"))
        if self._scratch_bytes:
            own.append(("__global uint *", "scratch"))
        if self.target.is_cpu:
            pointers = enumerate([*own, *placed])
            unpacking = [f"{c}{name} = ({c})addresses[{i}];" for i, (c, name) in pointers]
            return "__global const ulong *addresses, const int item", unpacking
        restrict = "" if self.may_alias else "restrict "
        declared = [f"{c}{restrict if name == 'constants' else ''}{name}" for c, name in own]
        for c, name in placed:
            # Work-groups meet in the workspace, so its loads must not be cached as read-only.
            declared.append(f"{c}{'' if name == 'workspace' else restrict}{name}, ulong {name}_at")
        return ",\n    ".join(declared), [f"{name} += {name}_at;" for _, name in placed]

    def parameter(self, tensor: int, dtype: DType, written: bool, offset: int = 0) -> Address:
        """The address of a tensor's first element, which lies `offset` bytes into its storage."""
        if tensor in self._parameters:
            return Address(self._parameters[tensor][1], Index(), dtype)
        name = self.name("out" if written else "in")
        self._multiples[name] = math.gcd(offset, vectors.WIDEST)
        qualifier = "" if written else "const "
        self._parameters[tensor] = f"__global {qualifier}{c_type(dtype)} *", name
        return Address(name, Index(), dtype)

    def constant(self, array: Array) -> Address:
        """The address of a dense copy of `array`."""
        name, start = self.name("table"), self._constant_bytes
        pointer = f"__global const {c_type(array.dtype)} *"
        self._prologue.append(f"{pointer}{name} = ({pointer})(constants + {start});")
        self._constants.append((start, array))
        self._multiples[name] = vectors.WIDEST
        self._constant_bytes += (array.nbytes // _CONSTANT_ALIGNMENT + 1) * _CONSTANT_ALIGNMENT
        return Address(name, Index(), array.dtype)

    def local_array(self, dtype: DType, count: int, width: int = 1, alignment: int = 0) -> str:
        """The name of `count` vectors that a group shares, at a multiple of `alignment` bytes."""
        name, size = self.name("shared"), width * dtype.itemsize
        alignment = alignment or size
        start = ceil_div(self._local_bytes, alignment) * alignment
        self.helper(_LOCAL_ARRAY)
        vector = c_type(dtype, width)
        self._prologue.append(f"LOCAL_ARRAY({vector}, {name}, {count}, {alignment}, {start});")
        self._local_bytes = start + count * size
        return name

    def scratch(self, words: int) -> str:
        """An expression for the address of `words` more 32-bit words of scratch."""
        start = self._scratch_bytes // 4
        self._scratch_bytes += ceil_div(4 * words, vectors.WIDEST) * vectors.WIDEST
        return f"(scratch + {start})"

    def workspace(self, dtype: DType, count: int) -> Address:
        """The address of `count` more elements of the workspace."""
        name, pointer = self.name("work"), f"__global {c_type(dtype)} *"
        self._prologue.append(
            f"{pointer}{name} = ({pointer})(workspace + {self._workspace_bytes});"
        )
        self._multiples[name] = vectors.WIDEST
        self._workspace_bytes += ceil_div(count * dtype.itemsize, _LINE) * _LINE
        return Address(name, Index(), dtype)

    def flag(self, error: OperandError) -> str:
        """The byte of the status that the kernel sets to have its stream raise `error`."""
        self._errors.setdefault(str(error), error)
        return f"status[{list(self._errors).index(str(error))}]"

    def accumulator(self, key: str, dtype: DType, width: int, close: Callable[[str], str]) -> str:
        """The name of a variable that starts as zero, and lasts for the whole work-item.

        There is one for each `key` and width. `close` gives the last statement that uses it.
        """
        if (key, width) not in self._accumulators:
            name = self._accumulators[key, width] = self.name("held")
            self._prologue.append(f"{c_type(dtype, width)} {name} = {literal(0, dtype, width)};")
            self._closing.append(close(name))
        return self._accumulators[key, width]

    def choose(
        self,
        key: str,
        ranked: Callable[[], Sequence[_Schedule]],
        if_legal: Callable[[tuple[int, ...]], _Schedule | None],
    ) -> _Schedule:
        """The schedule that was measured best for `key`, or else the likeliest."""
        tuned = self.target.tuned.get(key)
        chosen = if_legal(tuned) if tuned else None
        if tuned and not chosen:
            warnings.warn(f"the tuned schedule of {key} is stale", RuntimeWarning, stacklevel=2)
        chosen = chosen or next(iter(ranked()), None)
        if chosen is None:
            limit = f"work-groups of {self.target.max_group}"
            raise DeviceError(f"{key} does not fit in {limit}; try Options(fusion=False)")
        self._choice = Choice(key, chosen, ranked)
        return chosen

    def alignment(self, address: Address) -> int:
        """The bytes, up to the widest access, of which an address is surely a multiple."""
        offset = address.offset.multiple(self._multiples) * address.dtype.itemsize
        return math.gcd(self._multiples.get(address.pointer, 1), offset)

    def is_contiguous(self, address: Address, point: Point) -> bool:
        """Whether a vector's elements are neighbours, as they are within one head of attention."""
        if point.lane is None:
            return False
        return address.offset.step_in_vector(point.lane, point.width, self._multiples) == 1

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
        if isinstance(expression, Index) and not self.target.is_cpu:
            self._multiples[name] = expression.multiple(self._multiples)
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

    def unrolled(self, stem: str, count: int, in_source: bool) -> Iterator[Index]:
        """An unrolled loop. If `in_source`, all its turns are written out, in the present block."""
        if in_source:
            yield from map(Index.of, range(count))
            return
        with self.block(), self.loop(stem, count, unroll=count) as turn:
            yield turn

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

    @contextmanager
    def stores_last(self) -> Iterator[None]:
        """Put off the stores that lie in no inner block, so that no load has to wait behind one.

        In a chain, the compiler cannot know that a kernel reads nothing that it writes.
        """
        stores: list[_Store] = []
        self._put_off = self._depth, stores
        yield
        self._put_off = None
        for write in stores:
            write()

    def write_store(self, write: Callable[[], None]) -> None:
        """Call `write` now, unless `stores_last` puts it off."""
        if self._put_off and self._put_off[0] == self._depth:
            self._put_off[1].append(write)
        else:
            write()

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
        if dtype.kind == "f" and self.target.has_fma and not self.target.is_cpu:
            self.line(f"{total} = fma({a}, {b}, {total});")
        else:
            self.line(f"{total} += {a} * {b};")


def splat(value: str, dtype: DType, width: int) -> str:
    return value if width == 1 else f"({c_type(dtype, width)})({value})"


def lanes_of(vector: str, width: int) -> list[str]:
    """An expression for each lane of a named value."""
    return [vector + swizzle(lane, 1) for lane in range(width)] if width > 1 else [vector]

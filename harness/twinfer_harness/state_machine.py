"""The state diff on generated calls: both twins get the same ones, legal and illegal.

After each call the twins must agree on the error, every handle's state, the call log, the
driver's map counts and the visible bytes. This is the only module that needs hypothesis.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import twinfer
from twinfer import Backend, MemorySource, Padding, State, TensorHandle, TensorInfo, ops
from twinfer.graph.types import Array, Shape
from twinfer.numpy_backend.storage import bytes_of
from twinfer.tensors.importing import share_bytes
from twinfer.tensors.info import Region, WindowInfo
from twinfer.tensors.storage import POISON

_ROOT, _TILE = (2, 4, 4), (1, 2, 2)
"""Kernels run over these two shapes only, which keeps compilation short."""
_WINDOWS = (_TILE, (1, 4, 4), (2, 2, 4), (2, 4, 2), (1, 0, 2), _ROOT)
_INFOS = (TensorInfo(_ROOT), TensorInfo(_ROOT, padding=Padding(1, 2, 0, 1)))
_NEGATE = ops.Elementwise(ops.Function.NEG)
_SCRATCH = 1024
_MAP_CALLS = ("map", "map(False)", "wait", "unmap")
_STORAGE_CALLS = ("free", "manage", "allocate", "unimport")

_picks = st.integers(0, 23)
"""A position in a list, which wraps around."""


class StateMismatch(AssertionError):
    """A backend answered a call differently from the reference."""


class _Twin:
    """One backend's side of the diff."""

    def __init__(self, backend: Backend, runs_kernels: bool) -> None:
        self.backend = backend
        self.handles: list[TensorHandle] = []
        self.views: dict[int, Array] = {}
        """What `map` or `wait` returned, for each handle that is MAPPED."""
        self.hosts: dict[int, Array] = {}
        """The host array that each handle imported last."""
        self.groups = [
            twinfer.MemoryGroup(twinfer.MemoryManager(lifetimes))
            for lifetimes in (twinfer.BlobLifetimeManager(), twinfer.OffsetLifetimeManager())
        ]
        self.scratch = backend.create_buffer(_SCRATCH)
        self.stream = backend.create_stream()
        self._descriptor = twinfer.WorkingMemDescriptor()
        self._launches = self._bind_kernels() if runs_kernels else {}
        self._buffers: dict[int | None, int] = {}

    def _bind_kernels(self) -> dict[tuple[Shape, Shape, Shape], Callable[[], None]]:
        """A negation for each shape, source strides and target strides."""
        groups = {}
        for shape, *roots in itertools.product((_ROOT, _TILE), _INFOS, _INFOS):
            context = twinfer.WorkloadContext(self.backend)
            source, target = (
                context.create_tensor(
                    WindowInfo(root, Region((0, 0, 0), shape)), twinfer.MemoryType.USER
                )
                for root in roots
            )
            graph = twinfer.KernelComponentGraph(context)
            graph.add_new_component(twinfer.KernelComponent, _NEGATE, [source], [target])
            (groups[shape, roots[0].strides, roots[1].strides],) = graph.fuse(
                context.mem_map
            ).groups
        workloads = self.backend.workload_factory.create_workloads(list(groups.values()))
        return {
            key: workload.bind(self._descriptor, self.stream)
            for key, workload in zip(groups, workloads)
        }

    def add(self, handle: TensorHandle | None) -> None:
        if handle is None:
            raise StateMismatch(f"{self.backend} declined a sub-tensor")
        handle.get_tensor().label = f"handle {len(self.handles)}"
        self.handles.append(handle)

    def call(self, index: int, name: str) -> None:
        handle = self.handles[index]
        result = handle.map(False) if name == "map(False)" else getattr(handle, name)()
        if result is not None:
            self.views[index] = result
        elif name == "unmap":
            self.views.pop(index, None)

    def negate(self, source: int, target: int) -> None:
        x, y = self.handles[source], self.handles[target]
        self._descriptor.inputs[:], self._descriptor.outputs[:] = [x], [y]
        self._launches[x.get_shape(), x.get_strides(), y.get_strides()]()

    def driver_maps(self) -> list[int | None]:
        held = (handle.get_tensor().storage.memory for handle in self.handles)
        return [memory.buffer.driver_maps() if memory else None for memory in held]

    def take_log(self) -> list[object]:
        """The calls since the last look, with serial numbers replaced by what both twins share."""
        log = self.backend.log or []
        calls: list[object] = [
            replace(call, tensor=0, root=0, buffer=buffer, driver_maps=0)
            for call in log
            for buffer in [self._buffers.setdefault(call.buffer, len(self._buffers))]
        ]
        log.clear()
        return calls


class StateDiff(RuleBasedStateMachine):
    """Drives the reference and `backend`.

    Uninitialised bytes are NaN on the reference, and stay so through a kernel. They are not
    compared.
    """

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._runs_kernels = _accepts_negation(backend)
        self.reference = _Twin(twinfer.backend("reference"), self._runs_kernels)
        self.device = _Twin(backend, self._runs_kernels)
        self.twins = self.reference, self.device
        self._written = 0

    @initialize(logged=st.booleans())
    def start(self, logged: bool) -> None:
        """Begin with tensors that hold data. Without a log, a backend takes its fast paths."""
        for twin in self.twins:
            twin.backend.log = [] if logged else None
        for index, info in enumerate(_INFOS):
            self.create(info, group=None)
            self._call(index, "allocate")
            self.fill(index)
        self.create(_INFOS[1], group=1)
        for parent, corner in itertools.product((0, 1), ((0, 0, 0), (1, 1, 2))):
            self.create_window(parent, _TILE, corner)

    @rule(info=st.sampled_from(_INFOS), group=st.sampled_from([None, 0, 1]))
    def create(self, info: TensorInfo, group: int | None) -> None:
        for twin in self.twins:
            handle = twin.backend.tensor_handle_factory.create_tensor_handle(info, False)
            if group is not None:
                handle.set_memory_group(twin.groups[group])
            twin.add(handle)

    @rule(
        pick=_picks,
        shape=st.sampled_from(_WINDOWS),
        origin=st.tuples(st.integers(0, 1), st.integers(0, 2), st.integers(0, 2)),
    )
    def create_window(self, pick: int, shape: Shape, origin: Shape) -> None:
        parent = self._index(pick)

        def create(twin: _Twin) -> None:
            factory = twin.backend.workload_factory
            twin.add(factory.create_sub_tensor_handle(twin.handles[parent], shape, origin))

        self._both("a new window", create)

    @rule(pick=_picks, name=st.sampled_from(_MAP_CALLS + _STORAGE_CALLS))
    def call(self, pick: int, name: str) -> None:
        index = self._index(pick)
        if self._call(index, name) and name in _STORAGE_CALLS:
            self._compare_released_host(index)

    @rule(pick=_picks, names=st.permutations(_MAP_CALLS + _STORAGE_CALLS))
    def call_everything(self, pick: int, names: Sequence[str]) -> None:
        for name in names:
            self.call(pick, name)
            self.twins_agree()

    @rule(pick=_picks, names=st.sampled_from([("unmap",), ("wait",), ("wait", "unmap")]))
    def continue_map(self, pick: int, names: Sequence[str]) -> None:
        if mapped := self._in_states(State.MAP_PENDING, State.MAPPED):
            self._calls(mapped[pick % len(mapped)], *names)

    @rule(pick=_picks, blocking=st.booleans())
    def read(self, pick: int, blocking: bool) -> None:
        self._calls(self._index(pick), *(["map"] if blocking else ["map(False)", "wait"]), "unmap")

    @rule(pick=_picks)
    def write(self, pick: int) -> None:
        if mapped := self._in_states(State.MAPPED):
            self._write(mapped[pick % len(mapped)])

    @rule(pick=_picks)
    def fill(self, pick: int) -> None:
        index = self._index(pick)
        if self._call(index, "map"):
            self._write(index)
            self._call(index, "unmap")

    @rule(pick=_picks)
    def clear(self, pick: int) -> None:
        index = self._index(pick)
        self._both("clear", lambda twin: twin.handles[index].get_tensor().clear())

    @rule(pick=_picks, flaw=st.sampled_from([None, None, None, "short", "strided", "unaligned"]))
    def import_host(self, pick: int, flaw: str | None) -> None:
        index = self._index(pick)
        size = self.reference.handles[index].get_tensor().info().total_size
        values = self._fresh_values((2 * size // 4,)).view(np.uint8)
        cuts = {"short": np.s_[: size - 4], "strided": np.s_[::2], "unaligned": np.s_[1:]}
        hosts = {twin: values.copy()[cuts.get(flaw or "", np.s_[:size])] for twin in self.twins}
        if self._both("a host import", lambda twin: twin.handles[index].import_memory(hosts[twin])):
            self._compare_released_host(index)
            for twin in self.twins:
                twin.hosts[index] = hosts[twin]

    @rule(pick=_picks, offset=st.sampled_from([0, 4, 320, 640, 2, _SCRATCH - 8]))
    def import_device(self, pick: int, offset: int) -> None:
        index = self._index(pick)

        def adopt(twin: _Twin) -> None:
            piece = twin.scratch.slice(offset, _SCRATCH - offset)
            twin.handles[index].import_memory(piece, MemorySource.DEVICE)

        if self._both("a device import", adopt):
            self._compare_released_host(index)

    @rule(pick=_picks)
    def pass_through_group(self, pick: int) -> None:
        if empty := self._in_states(State.CREATED, State.FREED):
            self._calls(empty[pick % len(empty)], "manage", "allocate")

    @rule(group=st.sampled_from([1, 0]))
    def acquire(self, group: int) -> None:
        tensors = [handle.get_tensor() for handle in self.reference.handles]
        waiting = [tensor.storage for tensor in tensors if tensor.storage.memory is None]
        self._both("acquire", lambda twin: twin.groups[group].acquire())
        for storage in waiting:
            if storage.memory is not None:
                bytes_of(storage.memory)[:] = POISON

    @rule(group=st.sampled_from([1, 0]))
    def release(self, group: int) -> None:
        self._both("release", lambda twin: twin.groups[group].release())

    @rule(first=_picks, second=_picks, then_read=st.booleans())
    def run_kernel(self, first: int, second: int, then_read: bool) -> None:
        handles = self.reference.handles
        sources = [i for i, handle in enumerate(handles) if handle.get_shape() in (_ROOT, _TILE)]
        source = sources[first % len(sources)]
        targets = [
            i
            for i in sources
            if handles[i].get_shape() == handles[source].get_shape()
            and not _would_race(handles[source], handles[i])
        ]
        if targets and self._runs_kernels:
            target = targets[second % len(targets)]
            if self._both("a kernel", lambda twin: twin.negate(source, target)) and then_read:
                self.read(target, blocking=False)

    @rule(pick=_picks, name=st.sampled_from(["map", "map(False)"]), first=_picks, second=_picks)
    def run_kernel_during_map(self, pick: int, name: str, first: int, second: int) -> None:
        index = self._index(pick)
        if self._call(index, name):
            self.run_kernel(first, second, then_read=False)
            self._calls(index, "wait", "unmap")

    @invariant()
    def twins_agree(self) -> None:
        self._same("the states", lambda twin: [handle.state.name for handle in twin.handles])
        self._same("the logged calls", _Twin.take_log)
        self._same("the handles that gave a view", lambda twin: sorted(twin.views))
        # A driver need not count a map until it completes, and some keep no count.
        if not self._in_states(State.MAP_PENDING) and self.device.scratch.driver_maps() is not None:
            self._same("the driver's map counts", _Twin.driver_maps)
        for index, view in self.reference.views.items():
            _require_same_bytes(f"the view of handle {index}", view, self.device.views[index])
            if self.reference.handles[index].get_parent() is None:
                expected, found = (twin.handles[index].get_tensor().buffer() for twin in self.twins)
                assert expected is not None
                _require_same_bytes(f"the buffer of handle {index}", expected, found)

    def teardown(self) -> None:
        self.device.stream.finish()

    def _index(self, pick: int) -> int:
        return pick % len(self.reference.handles)

    def _in_states(self, *states: State) -> list[int]:
        return [i for i, handle in enumerate(self.reference.handles) if handle.state in states]

    def _call(self, index: int, name: str) -> bool:
        return self._both(f"{name} on handle {index}", lambda twin: twin.call(index, name))

    def _calls(self, index: int, *names: str) -> None:
        """Make the calls in turn, until one is refused."""
        for name in names:
            if not self._call(index, name):
                break
            self.twins_agree()

    def _both(self, what: str, action: Callable[[_Twin], object]) -> bool:
        """Act on both twins, and return whether the action was legal."""
        return self._same(f"the errors of {what}", partial(_error_of, action)) is None

    def _same(self, what: str, look: Callable[[_Twin], object]) -> object:
        expected, found = map(look, self.twins)
        if expected != found:
            backend = self.device.backend
            raise StateMismatch(f"{what} differ: {expected} by the reference, {found} by {backend}")
        return expected

    def _fresh_values(self, shape: Shape) -> Array:
        """Whole numbers that no earlier write used."""
        start, self._written = self._written, self._written + math.prod(shape)
        return np.arange(start + 1, self._written + 1, dtype=np.float32).reshape(shape)

    def _write(self, index: int) -> None:
        values = self._fresh_values(self.reference.handles[index].get_shape())
        for twin in self.twins:
            twin.views[index][...] = values

    def _compare_released_host(self, index: int) -> None:
        if index in self.reference.hosts:
            expected, found = (twin.hosts.pop(index) for twin in self.twins)
            _require_same_bytes(f"the memory that handle {index} gave back", expected, found)


def _accepts_negation(backend: Backend) -> bool:
    """A partial backend may lack the one kernel that is used here. It then gets the other calls."""
    builder = twinfer.NetworkBuilder()
    builder.output(builder.add(_NEGATE, builder.input("x", _ROOT)))
    network = builder.build()
    return backend.refusal(network.nodes[0], network) is None


def _error_of(action: Callable[[_Twin], object], twin: _Twin) -> str | None:
    try:
        action(twin)
    except twinfer.TwinferError as error:
        return type(error).__name__
    return None


def _would_race(source: TensorHandle, target: TensorHandle) -> bool:
    """Whether two of the reference's handles have an element in common."""
    tensors = source.get_tensor(), target.get_tensor()
    if not share_bytes(*(tensor.storage.memory for tensor in tensors)):
        return False
    a, b = (x.info().elements(bytes_of(x.storage.memory)) for x in tensors if x.storage.memory)
    return np.shares_memory(a, b)


def _require_same_bytes(what: str, expected: Array, found: Array | None) -> None:
    if found is None or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        raise StateMismatch(f"{what} is not {expected.dtype}{list(expected.shape)}")
    expected, found = expected.view(np.float32), found.view(np.float32)
    wrong = (expected.view(np.uint32) != found.view(np.uint32)) & ~np.isnan(expected)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise StateMismatch(f"{what} holds {found[at]} at {list(at)}, not {expected[at]}")


def run_state_diff(
    make_backend: Callable[[], Backend], sequences: int = 25, calls: int = 50, shrink: bool = True
) -> None:
    """Raise `StateMismatch`, with the calls that lead to it in its notes, if the twins differ.

    Each sequence gets a new backend. The same arguments give the same sequences.
    """

    class Machine(StateDiff):
        def __init__(self) -> None:
            super().__init__(make_backend())

    chosen = settings(
        max_examples=sequences,
        stateful_step_count=calls,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        derandomize=True,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Machine, settings=chosen)

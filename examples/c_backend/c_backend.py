"""A partial backend over `c_device.c`. It shares no storage, state or lifetime with the twins."""

import ctypes
import importlib.util
import itertools
import math
import weakref
from ctypes import c_float, c_size_t, c_void_p

import numpy as np

import twinfer
from twinfer import Claim, State, ops

device = ctypes.CDLL(importlib.util.find_spec("c_device").origin)
device.buffer_create.restype = device.buffer_address.restype = c_void_p


class CBuffer(twinfer.DeviceBuffer):
    def __init__(self, size, adopted=None):
        super().__init__(size)
        given = None if adopted is None else adopted.ctypes.data
        self.handle = c_void_p(device.buffer_create(c_void_p(given), c_size_t(size)))
        if not self.handle:
            raise twinfer.DeviceError(f"out of memory for a buffer of {size} bytes")
        self.address = device.buffer_address(self.handle)
        # Every view keeps this array alive, and the memory goes only when the array does.
        memory = (ctypes.c_ubyte * size).from_address(self.address)
        memory.adopted = adopted
        weakref.finalize(memory, device.buffer_destroy, self.handle).atexit = False
        self.data = np.frombuffer(memory, np.uint8)

    def driver_maps(self):
        return device.buffer_is_mapped(self.handle)


class CStorage(twinfer.Storage):
    """The library decides each transition. This class knows which windows are mapped."""

    def __init__(self):
        self._resting, self._maps = State.CREATED, {}

    def _after(self, call, claim=None):
        claim = claim or Claim()
        state = self.state(claim)
        after = device.state_after(call.encode(), state.value, self._resting.value)
        if not after or (claim not in self._maps and any(meet(claim, x) for x in self._maps)):
            raise twinfer.StateError(f"{call} is not legal on a tensor that is {state.name}")
        return State(after)

    def _bytes(self):
        if self.memory is None:
            raise twinfer.StateError("the tensor's memory group is not acquired")
        return self.memory

    def state(self, claim):
        return self._maps.get(claim, self._resting)

    def require(self, call):
        self._after(call)

    def manage(self):
        self._resting = self._after("manage")

    def allocate(self, size):
        after = self._after("allocate")
        if self._resting is not State.MANAGED:
            self.memory = CBuffer(size).slice(0, size)
        self._resting = after

    def lend(self, memory):
        self.memory = memory

    def import_memory(self, memory):
        self._resting = self._after("import_memory")
        if isinstance(memory, np.ndarray):
            memory = CBuffer(memory.size, memory).slice(0, memory.size)
        self.memory = memory

    def unimport(self):
        self._resting, self.memory = self._after("unimport"), None

    def free(self):
        self._resting, self.memory = self._after("free"), None

    def map(self, claim, blocking):
        after = self._after("map" if blocking else "start_map", claim)
        device.buffer_map(self._bytes().buffer.handle)
        self._maps[claim] = after

    def wait(self, claim):
        self._maps[claim] = self._after("wait", claim)

    def unmap(self, claim):
        self._after("unmap", claim)
        device.buffer_unmap(self._bytes().buffer.handle)
        del self._maps[claim]

    def mapped_bytes(self):
        memory = self._bytes()
        return memory.buffer.data[memory.offset : memory.offset + memory.size]

    def is_mapped(self):
        return bool(self._maps)

    def kernel_access(self, claim):
        self._after("kernel", claim)
        return self._bytes()


def meet(a, b):
    """Whether two claims share an element. One without a region is the whole tensor."""
    if a.region is None or b.region is None:
        return True
    return all(
        x.start < y.stop and y.start < x.stop for x, y in zip(a.region.slices, b.region.slices)
    )


def address(handle):
    """This backend asks for no padding and takes no concat, so each of its tensors is dense."""
    memory = handle.get_tensor().kernel_access()
    return c_void_p(memory.buffer.address + memory.offset)


class CWorkload(twinfer.Workload):
    def __init__(self, group, kernel, *numbers):
        super().__init__(group, group.inputs)
        self._kernel, self._numbers = kernel, numbers

    def bind(self, descriptor, stream):
        def launch():
            self.require_layouts(descriptor)
            handles = dict(zip(self.inputs, descriptor.inputs))
            sources = (address(handles[tensor]) for tensor in self.group.components[0].sources)
            self._kernel(*sources, address(descriptor.outputs[0]), *self._numbers)

        return launch


class NoFusion(twinfer.FusionPolicy):
    def accepts(self, members, joiner):
        return False


class CBackend(twinfer.Backend):
    name = "c"
    device_name = "a C library"
    clamp = device.clamp

    def __init__(self, device=None):
        super().__init__()

    def refusal(self, node, network):
        a, *others = operands = [network.types[name] for name in node.inputs]
        if any(x.dtype != np.float32 or not x.size for x in operands):
            return "it has only float32 kernels, for tensors with elements"
        match node.op:
            case ops.MatMul() if others[0].rank == 2:
                return None
            case ops.Elementwise(function=ops.Function.ADD):
                tail = tuple(itertools.dropwhile(lambda extent: extent == 1, others[0].shape))
                is_bias = a.shape[a.rank - len(tail) :] == tail
                return None if is_bias else "it repeats only the second operand, as a whole"
            case ops.Elementwise(function=ops.Function.CLAMP):
                return None
        return "it has no such kernel"

    def create_buffer(self, size):
        return CBuffer(size)

    def owns(self, buffer):
        return isinstance(buffer, CBuffer)

    def create_storage(self):
        return CStorage()

    def fusion_policy(self, graph, mem_map):
        return NoFusion(graph, mem_map)

    def lifetimes(self, steps, tensors, in_place):
        first, last = {}, {}
        for position, step in enumerate(steps):
            for name in tensors.keys() & {*step.inputs, *step.outputs}:
                if tensors[name].backend is self and tensors[name].home is twinfer.Home.ARENA:
                    first.setdefault(name, position)
                    last[name] = position
        return [twinfer.Lifetime((name,), first[name], last[name]) for name in sorted(first)]

    def write_code(self, group):
        return f"/* {group.components[0].op.label}, in c_device.c */"

    def create_workloads(self, groups):
        return [self._workload(group) for group in groups]

    def _workload(self, group):
        (component,) = group.components
        a, *others = (group.context.types[tensor] for tensor in component.sources)
        if isinstance(component.op, ops.MatMul):
            extents = math.prod(a.shape[:-1]), *others[0].shape
            return CWorkload(group, device.matmul, *map(c_size_t, extents))
        if others:
            return CWorkload(group, device.add, c_size_t(a.size), c_size_t(others[0].size))
        return CWorkload(
            group, self.clamp, c_size_t(a.size), *map(c_float, component.op.parameters)
        )


class OverrunningBackend(CBackend):
    """Its clamp writes past the end of a tensor whose size is no multiple of eight."""

    name = "c-overrun"
    clamp = device.clamp_in_whole_vectors

"""Hand-built handles, and kernels over them."""

import math

import numpy as np

import twinfer
from twinfer import MemoryType, TensorInfo, ops

NEGATE = ops.Elementwise(ops.Function.NEG)
ADD = ops.Elementwise(ops.Function.ADD)


def ramp(*shape, start=1):
    """Distinct whole numbers in float32."""
    return np.arange(start, start + math.prod(shape), dtype=np.float32).reshape(shape)


def created(backend, shape=(2, 3), padding=(0, 0, 0, 0), dtype="float32"):
    info = TensorInfo(shape, dtype, padding=padding)
    return backend.tensor_handle_factory.create_tensor_handle(info, is_memory_managed=False)


def holding(backend, values, padding=(0, 0, 0, 0)):
    """An allocated handle with `values` inside zeroed padding."""
    handle = created(backend, values.shape, padding, values.dtype)
    handle.allocate()
    handle.get_tensor().clear()
    write(handle, values)
    return handle


def write(handle, values):
    with handle.mapped() as elements:
        elements[...] = values


def read(handle):
    with handle.mapped() as elements:
        return elements.copy()


def read_padded(handle):
    tensor = handle.get_tensor()
    with tensor.mapped():
        info = tensor.info()
        return tensor.buffer().view(info.data_type).reshape(info.padded_shape).copy()


def bind_kernel(op, sources, target):
    """The launch of `op` over these handles' layouts, with its descriptor and its stream."""
    backend = target.get_tensor().backend
    context = twinfer.WorkloadContext(backend)
    *inputs, output = (
        context.create_tensor(handle.get_tensor().info(), MemoryType.USER)
        for handle in (*sources, target)
    )
    graph = twinfer.KernelComponentGraph(context)
    graph.add_new_component(twinfer.KernelComponent, op, inputs, [output])
    (workload,) = backend.workload_factory.create_workloads(graph.fuse(context.mem_map).groups)
    descriptor = twinfer.WorkingMemDescriptor(list(sources), [target])
    stream = backend.create_stream()
    return workload.bind(descriptor, stream), descriptor, stream


def run_kernel(op, sources, target):
    """Queue `op`. Nothing waits for it here: a later map must."""
    launch, _, _ = bind_kernel(op, sources, target)
    launch()

"""The component graph, and `fuse` under each backend's policy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import twinfer
from support.handles import ADD, NEGATE, created, holding, ramp, read
from twinfer import (
    ComponentServices,
    ComponentType,
    GraphError,
    KernelComponent,
    KernelComponentGraph,
    MemoryType,
    OutputComponent,
    Stage,
    TensorInfo,
    WorkloadContext,
    ops,
)

MATMUL, SOFTMAX, MULTIPLY = ops.MatMul(), ops.Softmax(0), ops.Elementwise(ops.Function.MUL)


class Sketch:
    """A graph of 2 × 2 tensors, unless a shape is given."""

    def __init__(self, backend=None):
        self.context = WorkloadContext(backend)
        self.graph = KernelComponentGraph(self.context, ComponentServices())

    def tensor(self, memory_type=MemoryType.USER, shape=(2, 2), **info):
        return self.context.create_tensor(TensorInfo(shape, **info), memory_type)

    def add(self, op, *sources, stage=Stage.RUN, **info):
        result = self.tensor(MemoryType.VIRTUAL, **info)
        self.graph.add_new_component(KernelComponent, op, sources, [result], stage)
        return result

    def store(self, source, **info):
        result = self.tensor(**info)
        self.graph.add_new_component(OutputComponent, source, result)
        return result

    def fuse(self):
        return self.graph.fuse(self.context.mem_map)

    def groups(self):
        return [[c.id for c in group.components] for group in self.fuse().groups]

    def run(self, inputs):
        """The contents of every stored tensor."""
        backend, fused = self.context.backend, self.fuse()
        handles = {tensor: holding(backend, values) for tensor, values in inputs.items()}
        for tensor, memory in fused.mem_map.items():
            if tensor not in handles and memory.memory_type is not MemoryType.VIRTUAL:
                info = self.context.infos[tensor]
                handles[tensor] = created(backend, info.shape, dtype=info.data_type)
                handles[tensor].allocate()
        stream = backend.create_stream()
        for workload in backend.workload_factory.create_workloads(fused.groups):
            sides = ([handles[x] for x in side] for side in (workload.inputs, workload.outputs))
            workload.bind(twinfer.WorkingMemDescriptor(*sides), stream)()
        return {tensor: read(handle) for tensor, handle in handles.items()}


@pytest.mark.parametrize(
    ("op", "kind"),
    [
        (ops.Conv(ops.Window((1, 1))), ComponentType.COMPLEX),
        (ops.Conv(ops.Window((3, 3)), groups=4), ComponentType.COMPLEX),
        (MATMUL, ComponentType.COMPLEX),
        (ops.MaxPool(ops.Window((2, 2))), ComponentType.COMPLEX),
        (ops.Resize((None,)), ComponentType.COMPLEX),
        (ops.Reshape((4,)), ComponentType.COMPLEX),
        (ADD, ComponentType.SIMPLE),
        (ops.Cast(np.dtype("int8")), ComponentType.SIMPLE),
        (SOFTMAX, ComponentType.UNFUSABLE),
    ],
)
def test_component_types(op, kind):
    assert KernelComponent(0, op, [0], [1]).type is kind
    assert OutputComponent(0, 0, 1).type is ComponentType.OUTPUT


def test_a_refused_component_changes_nothing_and_takes_no_id(backend):
    sketch = Sketch(backend)
    a, b, c, d = (sketch.tensor() for _ in range(4))
    wide = sketch.tensor(shape=(2, 3))
    add = sketch.graph.add_new_component
    assert [add(KernelComponent, NEGATE, [x], [y]) for x, y in ((a, b), (b, c))] == [0, 1]
    before = sketch.groups()
    for source, result, why in [
        (c, a, "cycle"),
        (d, d, "cycle"),
        (d, b, "already has a producer"),
        (c, 99, "no tensor"),
        (c, wide, "gives"),
    ]:
        with pytest.raises(GraphError, match=why):
            add(KernelComponent, NEGATE, [source], [result])
    assert sketch.groups() == before
    assert add(KernelComponent, NEGATE, [c], [d]) == 2


def test_fuse_needs_every_tensor_and_leaves_the_graph_unchanged(backend):
    sketch = Sketch(backend)
    x = sketch.tensor()
    between = sketch.add(MATMUL, x, x)
    sketch.store(sketch.add(MATMUL, between, x))
    graph, mem_map = sketch.graph, sketch.context.mem_map
    before = repr((graph.components, graph.readers, graph.producers, mem_map))
    with pytest.raises(GraphError):
        graph.fuse({tensor: memory for tensor, memory in mem_map.items() if tensor != between})
    fused = sketch.fuse()
    assert repr((graph.components, graph.readers, graph.producers, mem_map)) == before
    assert sketch.groups() == [[0], [1, 2]]
    assert [memory.memory_type.name for memory in fused.mem_map.values()] == [
        "USER",
        "AUXILIARY",
        "VIRTUAL",
        "USER",
    ]
    assert fused.mem_map[between].size == 16
    assert [code.count("kernel") > 0 for code in fused.write_workload_code()] == [True, True]


def test_the_walk_is_depth_first_from_the_inputs_in_id_order():
    sketch = Sketch()
    a, b = sketch.tensor(), sketch.tensor()
    from_b = sketch.add(SOFTMAX, b)
    left, _ = sketch.add(SOFTMAX, a), sketch.add(SOFTMAX, a)
    sketch.add(MATMUL, sketch.add(SOFTMAX, left), from_b)
    assert sketch.groups() == [[1], [3], [2], [0], [4]]


def test_after_the_root_only_simple_and_output_components_join():
    sketch = Sketch()
    x = sketch.tensor()
    y = sketch.add(NEGATE, sketch.add(MATMUL, sketch.add(NEGATE, x), x))
    sketch.store(y)
    z = sketch.add(SOFTMAX, y)
    sketch.store(z)
    sketch.store(sketch.add(NEGATE, z))
    assert sketch.groups() == [[0], [1, 2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("difference", "groups"),
    [
        ({}, [[0, 1]]),
        ({"shape": (3, 2, 2)}, [[0], [1]]),
        ({"data_layout": "NCHW"}, [[0], [1]]),
        ({"stage": Stage.PREPARE}, [[0], [1]]),
    ],
)
def test_a_joiner_has_the_roots_shape_layout_and_stage(difference, groups):
    sketch = Sketch()
    other, x = sketch.tensor(shape=difference.get("shape", (2, 2))), sketch.tensor()
    sketch.add(ADD, sketch.add(MATMUL, x, x), other, **difference)
    assert sketch.groups() == groups


def test_add_component_says_whether_it_joined():
    sketch = Sketch()
    x = sketch.tensor()
    sketch.add(NEGATE, sketch.add(MATMUL, sketch.add(MATMUL, x, x), x))
    group = twinfer.KernelComponentGroup(twinfer.FusionPolicy(sketch.graph, sketch.context.mem_map))
    assert list(map(group.add_component, sketch.graph.components.values())) == [True, False, True]
    assert [component.id for component in group.components] == [0, 2]


def test_the_default_policy_has_no_limit_on_a_group():
    sketch = Sketch()
    x = sketch.add(NEGATE, sketch.tensor())
    for _ in range(70):
        sketch.store(x := sketch.add(MULTIPLY, x, x))
    assert len(sketch.groups()) == 1


def test_a_backend_may_go_further(device):
    counts = []
    for backend in (twinfer.backend("reference"), twinfer.backend("opencl", device)):
        sketch = Sketch(backend)
        x = sketch.tensor()
        sketch.store(
            sketch.add(ops.Reshape((4,)), sketch.add(MATMUL, x, x), shape=(4,)), shape=(4,)
        )
        counts.append(len(sketch.groups()))
    assert counts == [2, 1]


def test_any_dag_is_split_and_runs(backend):
    sketch, a = Sketch(backend), ramp(2, 2)
    x = sketch.tensor()
    product = sketch.add(MATMUL, x, x)
    square = sketch.add(MULTIPLY, product, product)
    first = sketch.store(square)
    second = sketch.store(sketch.add(ADD, sketch.add(MATMUL, square, x), product))
    results = sketch.run({x: a})
    assert_array_equal(results[first], (a @ a) ** 2)
    assert_array_equal(results[second], (a @ a) ** 2 @ a + a @ a)


def test_fused_components_still_round_to_their_destination_type(backend):
    sketch = Sketch(backend)
    x = sketch.tensor()
    narrow = sketch.add(ops.Cast(np.dtype("int8")), x, data_type="int8")
    doubled = sketch.add(ADD, narrow, narrow, data_type="int8")
    result = sketch.store(sketch.add(ops.Cast(np.dtype("float32")), doubled))
    assert len(sketch.groups()) == 1
    assert sketch.run({x: np.float32([[1.75, -2.5], [100, 0]])})[result].tolist() == [
        [2, -4],
        [-56, 0],
    ]

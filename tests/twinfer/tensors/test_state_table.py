"""Each cell of the state table, for handles, tensors and windows."""

from types import SimpleNamespace

import numpy as np
import pytest

from support.handles import NEGATE, created, holding, ramp, read, run_kernel, write
from twinfer import MemoryGroup, MemoryImportError, StateError, SubTensorHandle, TensorInfo

TABLE = """
call          CREATED   MANAGED   ALLOCATED   IMPORTED    MAP_PENDING MAPPED FREED
manage        MANAGED   !         !           !           !           !      MANAGED
allocate      ALLOCATED ALLOCATED !           !           !           !      ALLOCATED
import_memory IMPORTED  !         !           IMPORTED    !           !      IMPORTED
unimport      !         !         !           CREATED     !           !      !
map           !         !         MAPPED      MAPPED      !           !      !
map(False)    !         !         MAP_PENDING MAP_PENDING !           !      !
wait          !         !         !           !           MAPPED      MAPPED !
unmap         !         !         !           !           back        back   !
free          !         !         FREED       FREED       !           !      FREED
kernel        !         !         ALLOCATED   IMPORTED    !           !      !
"""
(_, *STATES), *ROWS = map(str.split, TABLE.strip().splitlines())
CELLS = {(call, state): after for call, *row in ROWS for state, after in zip(STATES, row)}

ROUTES = [
    ("CREATED", []),
    ("MANAGED", ["manage"]),
    ("ALLOCATED", ["allocate"]),
    ("IMPORTED", ["import_memory"]),
    ("MAP_PENDING", ["allocate", "map(False)"]),
    ("MAP_PENDING", ["import_memory", "map(False)"]),
    ("MAPPED", ["allocate", "map"]),
    ("MAPPED", ["import_memory", "map(False)", "wait"]),
    ("FREED", ["allocate", "free"]),
]
MAP_CALLS = ("map", "map(False)", "wait", "unmap", "kernel")

each_call = pytest.mark.parametrize("call", [row[0] for row in ROWS])


def calls_on(subject, storage, manage, kernel):
    return {
        "manage": manage,
        "allocate": storage.allocate,
        "import_memory": lambda: storage.import_memory(ramp(2, 3)),
        "unimport": storage.unimport,
        "map": subject.map,
        "map(False)": lambda: subject.map(False),
        "wait": subject.wait,
        "unmap": subject.unmap,
        "free": storage.free,
        "kernel": kernel,
    }


def handle_calls(handle):
    backend = handle.get_tensor().backend
    handle.set_memory_group(MemoryGroup())
    return calls_on(
        handle,
        handle,
        handle.manage,
        lambda: run_kernel(NEGATE, [holding(backend, ramp(2, 3))], handle),
    )


def new_handle(backend):
    handle = created(backend)
    return SimpleNamespace(subject=handle, calls=handle_calls(handle))


def new_tensor(backend):
    tensor, group = backend.create_tensor(), MemoryGroup()
    tensor.allocator().init(TensorInfo((2, 3)))
    calls = calls_on(tensor, tensor.allocator(), lambda: group.manage(tensor), tensor.kernel_access)
    return SimpleNamespace(subject=tensor, calls=calls)


def require_cell(subject, calls, call, state, route):
    assert subject.state.name == state
    after = CELLS[call, state]
    if after == "!":
        with pytest.raises(StateError):
            calls[call]()
        after = state
    else:
        calls[call]()
    if after == "back":
        after = CELLS[route[0], "CREATED"]
    assert subject.state.name == after, route


@each_call
@pytest.mark.parametrize("make", [new_handle, new_tensor])
def test_a_root_follows_the_table(backend, make, call):
    for state, route in ROUTES:
        root = make(backend)
        for step in route:
            root.calls[step]()
        require_cell(root.subject, root.calls, call, state, route)


@each_call
def test_a_window_follows_the_table_and_leaves_storage_to_its_root(backend, call):
    for state, route in ROUTES:
        root = new_handle(backend)
        window = SubTensorHandle(root.subject, (2, 3), (0, 0))
        calls = handle_calls(window)
        for step in route:
            (calls if step in MAP_CALLS else root.calls)[step]()
        root_state = root.subject.state
        if call in MAP_CALLS:
            require_cell(window, calls, call, state, route)
        elif call in ("manage", "allocate"):
            calls[call]()
        else:
            with pytest.raises(MemoryImportError if call == "import_memory" else StateError):
                calls[call]()
        assert call in MAP_CALLS or window.state.name == state
        assert root.subject.state is root_state


@each_call
@pytest.mark.parametrize("blocking", [True, False])
def test_a_mapped_window_refuses_every_call_on_its_root(backend, call, blocking):
    root = new_handle(backend)
    root.calls["import_memory"]()
    window = SubTensorHandle(root.subject, (1, 1), (1, 1))
    window.map(blocking)
    with pytest.raises(StateError):
        root.calls[call]()
    assert root.subject.state.name == "IMPORTED"
    assert window.wait().tolist() == [[5]]


def test_a_refused_call_changes_no_bytes(backend):
    for (call, state), after in CELLS.items():
        if after == "!" and state in ("ALLOCATED", "MAPPED"):
            root = new_handle(backend)
            root.subject.allocate()
            write(root.subject, ramp(2, 3, start=10))
            buffer = root.subject.get_tensor().gc_buffer()
            view = root.subject.map() if state == "MAPPED" else None
            with pytest.raises(StateError):
                root.calls[call]()
            assert root.subject.get_tensor().gc_buffer() is buffer
            assert buffer.driver_maps() == (state == "MAPPED")
            found = read(root.subject) if view is None else view
            np.testing.assert_array_equal(found, ramp(2, 3, start=10))


def test_the_log_records_states_errors_and_driver_maps(backend):
    backend.log = []
    handle = created(backend)
    handle.allocate()
    handle.map()
    with pytest.raises(StateError):
        handle.free()
    handle.unmap()
    assert [(c.name, c.before.name, c.after.name, c.error, c.driver_maps) for c in backend.log] == [
        ("allocate", "CREATED", "ALLOCATED", None, 0),
        ("map", "ALLOCATED", "MAPPED", None, 1),
        ("free", "MAPPED", "MAPPED", "StateError", 1),
        ("unmap", "MAPPED", "ALLOCATED", None, 0),
    ]

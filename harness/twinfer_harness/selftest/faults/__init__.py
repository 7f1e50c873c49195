"""Every kind of fault, by name."""

from twinfer_harness.selftest.faults import (
    arithmetic,
    indexing,
    launches,
    lengths,
    maps,
    packing,
    plans,
    replays,
    resident,
    rewrites,
    transfers,
    winograd,
    workspace,
)
from twinfer_harness.selftest.planting import Fault

_KERNELS = (arithmetic, indexing, packing, winograd)
_RUNS = (launches, replays, resident, maps, transfers)
_COMPILER = (plans, workspace, rewrites)

FAULTS: dict[str, Fault] = {
    fault.name: fault
    for module in (*_KERNELS, *_RUNS, *_COMPILER, lengths)
    for fault in module.family.faults
}

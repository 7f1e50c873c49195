"""Every kind of fault, by name."""

from twinfer_harness.selftest.faults import (
    arithmetic,
    indexing,
    launches,
    maps,
    packing,
    plans,
    rewrites,
    transfers,
)
from twinfer_harness.selftest.planting import Fault

FAULTS: dict[str, Fault] = {
    fault.name: fault
    for module in (arithmetic, indexing, packing, launches, maps, transfers, plans, rewrites)
    for fault in module.family.faults
}

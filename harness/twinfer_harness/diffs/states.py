"""The state diff: a backend's log of handle calls, replayed against the reference's table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from twinfer.numpy_backend.storage import TRANSITIONS, overlap
from twinfer.tensors.info import Region
from twinfer.tensors.log import Call
from twinfer.tensors.storage import State

_MAPPED = (State.MAP_PENDING, State.MAPPED)


def replay(log: Sequence[Call], is_complete: bool = True) -> Iterator[tuple[int, str]]:
    """The position and nature of each breach in the log of a run, which refuses no call.

    After a breach the replay goes on from the state claimed, so one fault is reported once.
    """
    phases: dict[int, State] = {}
    maps: defaultdict[int, dict[int, tuple[int, Call]]] = defaultdict(dict)
    mapped_in: defaultdict[int | None, set[int]] = defaultdict(set)
    miscounted: set[int | None] = set()
    for position, call in enumerate(log):
        held = maps[call.root]
        phase = phases.setdefault(call.root, State.CREATED)
        before = held[call.tensor][1].after if call.tensor in held else phase
        others = [other.region for tensor, (_, other) in held.items() if tensor != call.tensor]
        if breach := _breach(call, before, phase, others):
            yield position, breach
        if call.after in _MAPPED:
            held[call.tensor] = position, call
            mapped_in[call.buffer].add(call.tensor)
        else:
            phases[call.root] = call.after
            if call.tensor in held:
                mapped_in[held.pop(call.tensor)[1].buffer].discard(call.tensor)
        claimed = min(len(mapped_in[call.buffer]), 1)
        if call.driver_maps not in (claimed, None) and call.buffer not in miscounted:
            miscounted.add(call.buffer)
            counts = f"{call.driver_maps} open maps of its buffer, but the states claim {claimed}"
            yield position, f"after {call.name}, the driver counts {counts}"
    if not is_complete:
        return
    for held in maps.values():
        for position, call in held.values():
            yield position, f"it is still {call.after.name} when the run ends"


def _breach(call: Call, before: State, phase: State, mapped: Sequence[Region | None]) -> str | None:
    action = "kernel access" if call.name == "kernel" else call.name
    outcome = f"it raised {call.error}" if call.error else "the backend allowed it"
    if call.before is not before:
        return f"before {action} it claims to be {call.before.name}, but it is {before.name}"
    if before not in TRANSITIONS[call.name]:
        return f"{action} is illegal on a tensor that is {before.name}, and {outcome}"
    if before not in _MAPPED and any(overlap(call.region, region) for region in mapped):
        return f"{action} is illegal over a region that is mapped, and {outcome}"
    if call.error:
        return f"{action} is legal on a tensor that is {before.name}, but {outcome}"
    after = TRANSITIONS[call.name][before] or phase
    if call.after is not after:
        return f"{action} must leave it {after.name}, but it claims to be {call.after.name}"
    return None

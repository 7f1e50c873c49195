"""Runs a padded network with its caches in working memory, and appends the new rows there."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from twinfer.api.arrays import as_input
from twinfer.api.compiled import CompiledModel
from twinfer.api.lengths.banks import Bank, Resident, in_banks
from twinfer.api.lengths.padded import PaddedCall
from twinfer.backends.base import Backend
from twinfer.backends.plan import Home
from twinfer.graph.types import Array, Shape, TensorType
from twinfer.importers.lengths.served import Cache

_KEPT_WINDOWS = 8
"""Every token's new rows lie in the same place, and a window takes long to make."""


class _Layout(NamedTuple):
    """The inputs that share a bank."""

    backend: Backend
    member: TensorType
    names: tuple[str, ...]


@dataclass(frozen=True)
class _Group:
    """A bank of caches that grow alike, and the bank in which a run leaves their new rows."""

    bank: Bank
    rows: Bank
    caches: Mapping[str, Cache]
    """By the output's name, in the order of the members."""


class _Binding:
    """A working memory of `call`'s network, whose caches lie in `banks`."""

    def __init__(self, call: PaddedCall, banks: Mapping[_Layout, Bank]) -> None:
        model, self._groups = call.model, list[_Group]()
        self._rows_at = functools.lru_cache(_KEPT_WINDOWS)(Bank.window)
        self._homes = {name: bank for layout, bank in banks.items() for name in layout.names}
        self.memory = model.create_working_mem_handle()
        self._streams = {layout.backend: layout.backend.create_stream() for layout in banks}
        input_ids = {name: at for at, name in enumerate(model.inputs)}
        output_ids = {name: at for at, name in enumerate(model.outputs)}
        outputs = {cache.input: name for name, cache in call.padding.caches.items()}
        for (backend, _, names), bank in banks.items():
            for member, name in enumerate(names):
                self.memory.keep_input(input_ids[name], bank.memory_of(member))
            caches = {outputs[x]: call.padding.caches[outputs[x]] for x in names if x in outputs}
            if not caches:
                continue
            rows = Bank(backend, model.optimized.outputs[next(iter(caches))], bank.size)
            self._groups.append(_Group(bank, rows, caches))
            for member, name in enumerate(caches):
                planned = model.plan.tensors.get(model.optimized.network.outputs[name])
                is_own = planned and planned.home is Home.OWN and planned.backend is backend
                # Any other rows, such as those that are an input, come by way of the host.
                if is_own and model.optimized.network.outputs[name] not in model.inputs:
                    self.memory.keep_output(output_ids[name], rows.memory_of(member))

    def found_in_place(self, inputs: Mapping[str, Any]) -> dict[str, Resident]:
        """The kept inputs, if each is given where it lies. Else none."""
        held = {name: inputs[name] for name in self._homes}
        for name, x in held.items():
            if not isinstance(x, Resident) or x.bank is not self._homes[name]:
                return {}
        return held

    def append(self, call: PaddedCall, results: Mapping[str, Array]) -> dict[str, Resident]:
        """Store the rows that a run has made, and return each cache by its input's name."""
        grown = {}
        for group in self._groups:
            output, first = next(iter(group.caches.items()))
            shape, added = call.live(call.padding.outputs[output]), call.live(first.rows)
            for member, (name, cache) in enumerate(group.caches.items()):
                grown[cache.input] = Resident(group.bank, member, shape)
                if name in results:
                    Resident(group.rows, member, results[name].shape).write(results[name])
            starts = [call.starts(cache, results) for cache in group.caches.values()]
            end = shape[first.axis] - added[first.axis]
            if {end}.issuperset(itertools.chain(*starts)):
                self._store(group, range(group.bank.size), added, _along(first.axis, end, shape))
                continue
            for member, listed in enumerate(starts):
                for entry, start in enumerate(listed):
                    self._store_entry(group, member, entry, start, added, shape)
        for stream in self._streams.values():
            stream.finish()
        return grown

    def _store(self, group: _Group, members: range, added: Shape, origin: Shape) -> None:
        """Copy new rows to a window at `origin`, whose first coordinate is also theirs."""
        axis = next(iter(group.caches.values())).axis
        source = self._rows_at(group.rows, members, added, _with(origin, axis, 0))
        target = group.bank.window(members, added, origin)
        self._streams[group.bank.backend].copy(source, target)

    def _store_entry(
        self, group: _Group, member: int, entry: int, start: int, added: Shape, shape: Shape
    ) -> None:
        """For a batch entry with a length of its own. Zeros follow its rows."""
        axis, members = next(iter(group.caches.values())).axis, range(member, member + 1)
        origin, end = _with(_along(axis, start, shape), 0, entry), start + added[axis]
        self._store(group, members, _with(added, 0, 1), origin)
        if end < shape[axis]:
            rest = _with(_with(shape, 0, 1), axis, shape[axis] - end)
            with group.bank.window(members, rest, _with(origin, axis, end)).mapped() as elements:
                elements[...] = 0


@dataclass(frozen=True)
class CacheMemory:
    """The banks of one sequence, and a working memory on them for each network that has run."""

    banks: Mapping[_Layout, Bank] = field(default_factory=dict)
    bindings: dict[CompiledModel, _Binding] = field(default_factory=dict)

    def run(
        self, call: PaddedCall, inputs: Mapping[str, Any], kept: Collection[str]
    ) -> tuple[dict[str, Array], dict[str, Resident], "CacheMemory"]:
        """The outputs but the caches, the `kept` inputs for the next run, and their memory.

        Those inputs may be given as the previous run left them. A failed run changes none.
        """
        memory, held = self._holding(call, inputs, kept)
        if call.model not in memory.bindings:
            memory.bindings[call.model] = _Binding(call, memory.banks)
        # After an error or an interrupt, the working memory may be in any state and is dropped.
        binding = memory.bindings.pop(call.model)
        others = {name: x for name, x in inputs.items() if name not in held}
        arrays = {name: x.read() if isinstance(x, Resident) else x for name, x in others.items()}
        results = call.model.run_kept(binding.memory, call.padded(arrays))
        held |= binding.append(call, results)
        memory.bindings[call.model] = binding
        return call.cut(results), held, memory

    def _holding(
        self, call: PaddedCall, inputs: Mapping[str, Any], kept: Collection[str]
    ) -> tuple["CacheMemory", dict[str, Resident]]:
        """This memory if the `kept` inputs lie in it as `call` needs them, or else a new one."""
        binding = self.bindings.get(call.model)
        if binding and (in_place := binding.found_in_place(inputs)):
            return self, in_place
        banks, held = {}, dict[str, Resident]()
        for layout in _layouts(call, kept):
            bank = self.banks.get(layout)
            given = [inputs[name] for name in layout.names]
            if bank is None or not all(isinstance(x, Resident) and x.bank is bank for x in given):
                bank = Bank(layout.backend, layout.member, len(given))
                given = _moved(call, layout, bank, given)
            banks[layout] = bank
            held.update(zip(layout.names, given))
        return (self if banks == self.banks else CacheMemory(banks)), held


def _layouts(call: PaddedCall, kept: Collection[str]) -> list[_Layout]:
    """Caches share a bank if they have one type, one length and one kind of rows."""
    optimized = call.model.optimized
    growths = {
        cache.input: (cache.axis, cache.rows, call.padding.outputs[name])
        for name, cache in call.padding.caches.items()
    }
    alike: defaultdict[tuple[Backend, TensorType, object], list[str]] = defaultdict(list)
    for name in kept:
        alike[optimized.owner(name), optimized.inputs[name], growths.get(name)].append(name)
    return [
        _Layout(backend, member, run)
        for (backend, member, _), names in alike.items()
        for run in in_banks(names, member)
    ]


def _moved(call: PaddedCall, layout: _Layout, bank: Bank, given: list[Any]) -> list[Resident]:
    """Fill a new bank, from the caller's arrays or from the bank of a smaller capacity."""
    stream = layout.backend.create_stream()
    moved = [Resident(bank, at, call.shapes[name]) for at, name in enumerate(layout.names)]
    for name, old, new in zip(layout.names, given, moved):
        if not isinstance(old, Resident):
            new.write(as_input(name, old, layout.member.with_shape(new.shape)))
        elif old.bank.backend is layout.backend:
            stream.copy(old.window(), new.window())
        else:
            new.write(old.read())
    stream.finish()
    return moved


def _with(numbers: Shape, axis: int, number: int) -> Shape:
    return (*numbers[:axis], number, *numbers[axis + 1 :])


def _along(axis: int, start: int, shape: Shape) -> Shape:
    return _with((0,) * len(shape), axis, start)

"""Follows a model through the calls of a generation.

Each call's network gets the three diffs, on a cache that the harness has kept itself. The user's
`sequence` must then give the same bits, hold the same cache, and leave its spare room alone.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from twinfer.api.lengths.padded import PaddedCall
from twinfer.api.lengths.sequence import by_convention
from twinfer.api.model import Model
from twinfer.errors import DeviceError, ModelError, OperandError, TwinferError
from twinfer.graph.types import Array
from twinfer.importers.sources import Reader
from twinfer_harness.diffs.loaded.judged import Check, Fault, Judged, have_same_bits
from twinfer_harness.inputs.language.calls import Calls
from twinfer_harness.inputs.lengths import (
    corner,
    declared_shapes,
    padded_network,
    poison,
    poisoned_inputs,
)
from twinfer_harness.results.result import Result
from twinfer_harness.verdict import Verdict


@dataclass(frozen=True)
class Script:
    """The calls to make."""

    first: Mapping[str, Array]
    counts: Sequence[int] = (1, 1, 1, 3)
    """The tokens of each later one. The third on one network is a replay."""
    crosses: bool = True
    """Whether two more calls fill the cache's capacity, and then pass it."""


def check_sequence(model: Model, read: Reader, script: Script, check: Check) -> Result:
    """The result of the first call that disagrees, or else of the least conclusive."""
    follower, results = _Follower(model, read, script.first, check), list[Result]()
    for result in follower.follow(script):
        if result.verdict is Verdict.DISAGREE:
            return result
        results.append(result)
    result = min(results, key=lambda result: result.verdict is Verdict.AGREE)
    if not results[1:]:
        return result
    crossing = "across a capacity" if follower.has_crossed else "within one capacity"
    return replace(result, runs=(*result.runs[:-1], f"{len(results)} calls {crossing}"))


class _Follower:
    def __init__(
        self, model: Model, read: Reader, first: Mapping[str, Array], check: Check
    ) -> None:
        self._model, self._read, self._check = model, read, check
        self._declared = declared_shapes(read)
        self._carry = by_convention(self._declared)
        self._sequence = model.sequence() if self._carry else None
        self._cache = {name: first[name] for name in self._carry}
        self._call: PaddedCall | None = None
        self._number = 0
        self.has_crossed = False

    def follow(self, script: Script) -> Iterator[Result]:
        yield self._judge(script.first)
        if self._sequence is None:
            return
        calls, added = Calls(self._declared, script.first, self._carry), 0
        for count in script.counts:
            yield self._judge(calls.after(added, count))
            added += count
        if not (script.crosses and self._call and self._call.padding.caches):
            return
        cache, skipped = self._nearly_full(self._call)
        # A model's table of positions may end first. Then no user can cross the capacity.
        with contextlib.suppress(ModelError, OperandError):
            yield self._judge(calls.after(added + skipped, 1) | cache)
            yield self._judge(calls.after(added + skipped + 1, 1))
            self.has_crossed = True

    def _nearly_full(self, call: PaddedCall) -> tuple[dict[str, Array], int]:
        """The caches with their rows repeated until one is spare, and how many that adds."""
        caches = call.padding.caches.values()
        spare = min(
            call.model.inputs[x.input].shape[x.axis] - self._cache[x.input].shape[x.axis]
            for x in caches
        )
        skipped, longer = max(spare - 1, 0), {}
        for cache in caches:
            rows = range(self._cache[cache.input].shape[cache.axis] + skipped)
            longer[cache.input] = self._cache[cache.input].take(rows, cache.axis, mode="wrap")
        return longer, skipped

    def _judge(self, given: Mapping[str, Array]) -> Result:
        """One call. The harness's cache stands in for the carried inputs that are not `given`."""
        self._number += 1
        inputs = self._cache | dict(given)
        shapes = {name: x.shape for name, x in inputs.items()}
        call = self._call = self._model.padded_call(shapes)
        if call is None:
            judged = self._check(self._read(shapes), inputs)
        else:
            network, padding = padded_network(self._read, call.padding.origin)
            judged = self._check(network, poisoned_inputs(network, padding, inputs))
        result = judged.result
        if judged.is_sound:
            expected = _live(call, judged, inputs) if call else dict(judged.outputs)
            self._cache = {x: expected.get(y, inputs[x]) for x, y in self._carry.items()}
            result = judged.with_run("loaded", list(self._faults(given, expected)))
        if self._sequence is None:
            return result
        where = f"in call {self._number} of a sequence, "
        return replace(
            result, findings=[replace(x, message=where + x.message) for x in result.findings]
        )

    def _faults(self, given: Mapping[str, Array], expected: Mapping[str, Array]) -> Iterator[Fault]:
        sequence = self._sequence
        poisoned = self._poison_spare_room()
        try:
            outputs = (sequence or self._model).run(given)
        except DeviceError:
            raise
        except TwinferError as error:
            yield next(iter(expected)), f"the loaded model fails: {error}"
            return
        for name, y in outputs.items():
            if not have_same_bits(y, expected[name]):
                yield name, "the loaded model gives other bits than the traced run"
        for name, held in (sequence.cache if sequence else {}).items():
            output = self._carry[name] if self._carry[name] in expected else next(iter(expected))
            if not have_same_bits(held, self._cache[name]):
                yield output, f"the kept {name!r} is not what the traced runs made of it"
            elif name in poisoned and not self._has_its_poison(name, poisoned[name]):
                yield output, f"the run wrote past the live length of {name!r}"

    def _poison_spare_room(self) -> dict[str, object]:
        """Returns the bank of each resident input."""
        residents = self._sequence.residents if self._sequence else {}
        for resident in residents.values():
            whole = resident.at_capacity()
            whole.write(poison(whole.shape, resident.read()))
        return {name: resident.bank for name, resident in residents.items()}

    def _has_its_poison(self, name: str, bank: object) -> bool:
        """A cache that has moved to another bank was never poisoned there."""
        resident = self._sequence.residents.get(name) if self._sequence else None
        if resident is None or resident.bank is not bank:
            return True
        whole = resident.at_capacity().read()
        return have_same_bits(whole, poison(whole.shape, resident.read()))


def _live(call: PaddedCall, judged: Judged, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The model's outputs, from those of its padded network."""
    outputs, padding = judged.outputs, call.padding
    live = {x: outputs[x][corner(call.live(shape))] for x, shape in padding.outputs.items()}
    for name, cache in padding.caches.items():
        past, rows = inputs[cache.input], outputs[name][corner(call.live(cache.rows))]
        live[name] = np.concatenate([past.astype(rows.dtype), rows], cache.axis)
        for entry, start in enumerate(call.starts(cache, outputs)):
            own = np.moveaxis(live[name][entry], cache.axis - 1, 0)
            own[start:] = 0
            own[start : start + rows.shape[cache.axis]] = np.moveaxis(
                rows[entry], cache.axis - 1, 0
            )
    return live

"""Counts and conditions that the import assumed, and that honest rounding may change.

The import takes those of the reference's run. If a dump disagrees with that network, the model is
imported again for the other values that samples give, and the best reading stands.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from twinfer.errors import BindingError, ModelError, OperandError, UnsupportedError
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.dumps.readings import Reading
from twinfer_harness.diffs.values.dumps.tables import judge_table
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.sampling.ensemble import Sampler, store_format
from twinfer_harness.diffs.values.sampling.machines import LEANING_BATCHES
from twinfer_harness.diffs.values.sampling.verdict import can_sample
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.verdict import Verdict

Importer: TypeAlias = Callable[[Sequence[bytes]], Network]
"""Imports the model, given the values of its first few assumptions."""

_MOST_READINGS = 12
_FEW = 8
"""So many values of a count are all tried."""


@dataclass(frozen=True)
class _Doubt:
    """An assumption that some honest run does not confirm."""

    earlier: tuple[bytes, ...]
    """The values of the assumptions before it."""
    tensor: str
    assumed: Array
    values: list[Array]
    """The exact one, from the dumped tensors, and then the samples'."""

    @property
    def counts(self) -> range:
        """All that honest runs may give, if it is one integer."""
        if self.assumed.size != 1 or self.assumed.dtype.kind not in "iu":
            return range(0)
        low, high = int(np.min(self.values)), int(np.max(self.values))
        slack = (high - low) // 4
        return range(low - slack, high + slack + 1)


@dataclass(frozen=True)
class _Alternative:
    reading: Reading
    is_forced: bool
    """An exact run has another count, so it is no yardstick for what follows the count."""


@np.errstate(all="ignore")
def best_reading(first: Reading, read: Importer) -> tuple[Reading, list[Judgement]]:
    """The reading with the fewest disagreements, and its judgements."""
    if not _computed(first.network) or not _unsettled(first.judgements):
        return first, first.judgements
    search = _Search(first, read)
    best = search.best()
    judgements = best.reading.judgements
    if best.is_forced or search.is_cut_short:
        judgements = [search.weakened(judgement, best) for judgement in judgements]
    return best.reading, _by_rows(best.reading, judgements, search)


class _Search:
    def __init__(self, first: Reading, read: Importer) -> None:
        self._first, self._read = first, read
        self._drawn: dict[Network, dict[str, list[Array]]] = {}
        self._tries = 0
        self._is_incomplete = False
        self.is_cut_short = False
        """Something disagrees, but not every reading was tried."""

    def best(self) -> _Alternative:
        best = _Alternative(self._first, is_forced=False)
        others = self._alternatives(best, 0)
        while any(self._may_tip(best.reading, x) for x in best.reading.judgements):
            other = next(others, None)
            if other is None:
                self.is_cut_short = self._is_incomplete
                break
            if len(other.reading.fitted.misshapen) < _disagreements(best.reading):
                with contextlib.suppress(OperandError):
                    best = min(best, other, key=lambda each: _disagreements(each.reading))
        return best

    def weakened(self, judgement: Judgement, best: _Alternative) -> Judgement:
        """Inconclusive, if it rests on a count that is not known."""
        network, name = best.reading.network, judgement.tensor
        if judgement.verdict is Verdict.DISAGREE:
            is_open = self.is_cut_short and self._may_tip(best.reading, judgement)
        else:
            is_settled = judgement.verdict is Verdict.AGREE and (
                network.outputs[name] in network.constants
                or name not in {each.tensor for each in _unsettled(self._first.judgements)}
            )
            is_open = best.is_forced and not is_settled
        doubt = self._doubt(self._first, 0)
        if not (is_open and doubt):
            return judgement
        node = ", ".join(map(repr, self._first.network.producers[doubt.tensor].origin))
        reason = f"rounding decides the size of the result of {node}; dump what that reads"
        return Judgement(name, judgement.nodes, Verdict.INCONCLUSIVE, reason, judgement.elements)

    def widest(self) -> Reading | None:
        """The reading with the largest counts, in which no sample's list is cut off."""
        reading, start = self._first, 0
        for _ in range(_FEW):
            doubt = self._doubt(reading, start)
            if doubt is None:
                return reading
            wider = self._under(doubt, np.max(doubt.values, axis=0)) if doubt.counts else None
            if wider is None:
                break
            reading, start = wider, len(doubt.earlier) + 1
        return None

    def _may_tip(self, reading: Reading, judgement: Judgement) -> bool:
        """Whether it disagrees, and the import came to it after an assumption."""
        network = reading.network
        assumed = min(network.positions[tensor] for tensor in _computed(network).values())
        tensor = network.outputs[judgement.tensor]
        is_alias = tensor != judgement.tensor  # A branch may hand on an earlier tensor.
        follows = is_alias or network.positions.get(tensor, len(network.nodes)) > assumed
        return judgement.verdict is Verdict.DISAGREE and follows

    def _alternatives(self, current: _Alternative, start: int) -> Iterator[_Alternative]:
        """Other values for the assumptions from the one at `start` on."""
        doubt = self._doubt(current.reading, start)
        if doubt is None:
            return
        for value in self._values(current.reading, doubt):
            if self._tries >= _MOST_READINGS:
                self._is_incomplete = True
                return
            other = current
            if not np.array_equal(value, doubt.assumed):
                self._tries += 1
                if (reading := self._under(doubt, value)) is None:
                    continue
                is_exact = value.dtype == bool or np.array_equal(value, doubt.values[0])
                yield (other := _Alternative(reading, current.is_forced or not is_exact))
            yield from self._alternatives(other, len(doubt.earlier) + 1)

    def _values(self, reading: Reading, doubt: _Doubt) -> list[Array]:
        """What to try, the likeliest first. A dumped extent may give a count away."""
        if not doubt.counts:
            return list({value.tobytes(): value for value in doubt.values}.values())
        assumed, network = int(doubt.assumed.item()), reading.network
        shapes = {name: x.shape for name, x in reading.fitted.arrays.items()}
        extents = [
            (ours, theirs)
            for name, shape in (reading.fitted.misshapen | shapes).items()
            if name not in network.inputs
            for ours, theirs in zip(network.types[network.outputs[name]].shape, shape)
        ]
        likely = [theirs for ours, theirs in extents if ours == assumed]
        if len(doubt.counts) <= _FEW or not likely:
            likely += [assumed, *(assumed + theirs - ours for ours, theirs in extents)]
            likely += sorted(doubt.counts, key=lambda count: abs(count - assumed))
        possible = (count for count in dict.fromkeys(likely) if count in doubt.counts)
        return [np.full_like(doubt.assumed, count) for count in possible]

    def _under(self, doubt: _Doubt, value: Array) -> Reading | None:
        with contextlib.suppress(ModelError, OperandError, UnsupportedError, BindingError):
            return replace(self._first, network=self._read([*doubt.earlier, value.tobytes()]))
        return None

    def _doubt(self, reading: Reading, start: int) -> _Doubt | None:
        """The first from the assumption at `start` on."""
        network, computed = reading.network, _computed(reading.network)
        assumed = [network.signature.assumptions[name] for name in computed]
        if assumed[start:] and network not in self._drawn:
            known = reading.dumped | reading.inputs
            self._drawn[network] = _drawn(reading, [*computed.values()], known)
        for at, tensor in itertools.islice(enumerate(computed.values()), start, None):
            values = self._drawn[network].get(tensor, [])
            if any(value.tobytes() != assumed[at] for value in values):
                value = network.types[tensor].read(assumed[at])
                return _Doubt(tuple(assumed[:at]), tensor, value, values)
        return None


def _computed(network: Network) -> dict[str, str]:
    """The tensor behind each assumption that is not an input, in the import's order."""
    names = (name for name in network.signature.assumptions if name not in network.inputs)
    return {name: network.outputs[name] for name in names}


def _unsettled(judgements: Sequence[Judgement]) -> list[Judgement]:
    return [judgement for judgement in judgements if judgement.verdict is not Verdict.AGREE]


def _disagreements(reading: Reading) -> int:
    return sum(judgement.verdict is Verdict.DISAGREE for judgement in reading.judgements)


def _drawn(
    reading: Reading, tensors: Sequence[str], known: dict[str, Array]
) -> dict[str, list[Array]]:
    """Each tensor's exact value, and then those of machines that lean either way at thresholds."""
    network, known = reading.network, known | dict(reading.network.constants)
    cut = (Piece.cut(network, name, known, reading.arithmetic) for name in dict.fromkeys(tensors))
    pieces = list(filter(can_sample, cut))
    sampler = Sampler(known, reading.arithmetic, pieces, progress=reading.progress)
    found: dict[str, list[Array]] = {}
    for batch, piece in itertools.product(LEANING_BATCHES, pieces):
        try:
            drawn, dtype = sampler.draw(piece, batch), network.types[piece.target].dtype
        except OperandError:
            return {}  # A dumped tensor has an index that is out of range, and its own finding.
        values = found.setdefault(piece.target, [drawn.exact.astype(dtype)])
        values += [sample.astype(dtype) for sample in drawn.samples]
    return found


def _by_rows(reading: Reading, judgements: list[Judgement], search: _Search) -> list[Judgement]:
    """Settles the inconclusive tensors that are lists. Those of one count are one table."""
    open_ = {each.tensor for each in judgements if each.verdict is Verdict.INCONCLUSIVE}
    wide = search.widest() if open_ else None
    if wide is None:
        return judgements
    settled: dict[str, tuple[Verdict, str]] = {}
    for name, count in reversed(_computed(wide.network).items()):
        axes = _lists(reading, wide.network, name)
        waiting = open_.intersection(axes) - settled.keys()
        if waiting and (found := _judge_lists(reading, wide, count, axes)):
            settled |= dict.fromkeys(waiting, found)
    return [
        Judgement(x.tensor, x.nodes, *settled[x.tensor], x.elements, arithmetic=("row by row",))
        if x.tensor in settled
        else x
        for x in judgements
    ]


def _lists(reading: Reading, wide: Network, assumption: str) -> dict[str, int]:
    """The dumped tensors that are as long as an assumed count in both networks, with that axis."""
    network, count = reading.network, wide.outputs[assumption]
    declared = wide.types[count]
    if declared.size != 1 or assumption not in network.signature.assumptions:
        return {}
    lengths = tuple(
        declared.read(x.signature.assumptions[assumption]).item() for x in (network, wide)
    )
    found = {}
    for name in reading.fitted.arrays:
        if wide.positions.get(wide.outputs.get(name, ""), -1) > wide.positions[count]:
            extents = zip(*(x.types[x.outputs[name]].shape for x in (network, wide)))
            axes = [axis for axis, both in enumerate(extents) if both == lengths]
            found.update({name: axes[0]} if len(axes) == 1 else {})
    return found


def _judge_lists(
    reading: Reading, wide: Reading, count: str, axes: dict[str, int]
) -> tuple[Verdict, str] | None:
    network = wide.network
    tensors = [network.outputs[name] for name in axes]
    earlier = {
        x: y
        for x, y in wide.dumped.items()
        if network.positions.get(x, 0) < network.positions[count]
    }
    drawn = _drawn(wide, [count, *tensors], earlier | wide.inputs)
    if not drawn.keys() >= {count, *tensors}:
        return None

    def table(arrays: Iterable[Array]) -> Array:
        lists = [np.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes.values())]
        rows = [x.reshape(len(x), math.prod(x.shape[1:])) for x in lists]
        return np.hstack(rows, dtype=np.float64)

    def unit(tensor: str) -> Array:
        format_ = store_format(network, tensor, reading.arithmetic)
        return np.full(network.types[tensor].shape, format_.unit if format_ else 0)

    exact, *samples = (
        table(drawn[tensor][at] for tensor in tensors)[: length.item()]
        for at, length in enumerate(drawn[count])
    )
    got = table(reading.fitted.arrays[name] for name in axes)
    units = table(map(unit, tensors)).max(axis=0, initial=0)
    return judge_table(got, exact, samples, units, reading.arithmetic.name)

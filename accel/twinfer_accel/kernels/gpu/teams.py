"""Operators over rows on a GPU: a team of work-items shares each long row."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from twinfer.graph import ops
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.gpu.folds import folded, radices
from twinfer_accel.kernels.gpu.hopper.chain import granule
from twinfer_accel.kernels.gpu.keys import key_of, result_types
from twinfer_accel.kernels.gpu.loops import pointwise
from twinfer_accel.kernels.gpu.vectors import WIDEST
from twinfer_accel.kernels.index import Index, Point, ceil_div, unflatten
from twinfer_accel.kernels.rows import (
    Combine,
    Rows,
    SerialSweep,
    Sweep,
    Term,
    across_lanes,
    write_row,
)
from twinfer_accel.kernels.scalars import c_type

_SHORT_ROW = 32
"""Up to this length, one work-item takes a whole row."""
_HELD = 32
"""Up to this many elements of a row stay in an item's registers."""
_UNROLLED, _MAX_GROUP = 8, 256
_FEW_TURNS = 4
_FOLDS = 2
"""The most that an operator has."""


class Team(NamedTuple):
    """A group takes `rows` rows, each with `members` items that load `lanes` elements at once."""

    members: int
    rows: int
    lanes: int


def _ranked_teams(kernel: Fused, space: Rows) -> list[Team]:
    target, count, x = kernel.target, math.prod(space.kept), kernel.anchor.sources[0]
    stored, itemsize = kernel.group.context.infos[x].data_type.itemsize, kernel.dtype(x).itemsize
    widest = max(stored, *(dtype.itemsize for dtype in result_types(kernel)))
    passes = 1 if isinstance(kernel.anchor.op, ops.Reduce) else 3

    def cost(team: Team) -> float:
        """All items' instructions, and the waits of one item while the device is not full."""
        turns, levels = ceil_div(space.length, team.members * team.lanes), radices(team.members)
        run = stored * (team.members * team.lanes if space.is_innermost else team.rows)
        loads = turns * (1 if turns * team.lanes <= _HELD else passes)
        folding = min(passes, _FOLDS) * (2 * sum(levels) + 6 * len(levels))
        work = loads * (6 + 256 / run) + turns * team.lanes * 5 * passes + folding + 40
        groups = ceil_div(ceil_div(count, team.rows), target.units)
        crowding = 1 + turns * team.lanes * (passes > 1) / 400
        items = groups * max(team.members * team.rows, 64) * crowding
        return work * (items + 256) + 6000 * ceil_div(loads, _UNROLLED)

    def fits(team: Team) -> bool:
        size = team.members * team.rows
        return (
            size <= min(target.max_group, _MAX_GROUP)
            and _FOLDS * len(radices(team.members)) * size * itemsize <= target.local_bytes // 2
            and (team.members - 1) * team.lanes < 2 * space.length
            and team.rows < 2 * count
        )

    powers = [2**n for n in range(_MAX_GROUP.bit_length())]
    lanes = (2, 4, min(WIDEST // widest, 8)) if space.is_innermost else (1,)
    widths = {math.gcd(space.length, n) for n in lanes}
    teams = itertools.starmap(Team, itertools.product(powers, powers, widths))

    def rank(team: Team) -> tuple[bool, float, Team]:
        return team.members * team.rows % granule(target) > 0, cost(team), team

    return sorted(filter(fits, teams), key=rank)


class _TeamSweep(Sweep):
    """Neighbouring items take neighbouring elements, be they of one row or of several.

    A row past the last repeats it, and stores nothing.
    """

    def __init__(self, kernel: Fused, rows: Rows, team: Team) -> None:
        code, count = kernel.code, math.prod(rows.kept)
        group, self._thread = code.work_group(ceil_div(count, team.rows), team.members * team.rows)
        order = 1 if rows.is_innermost else -1
        own, member = unflatten(self._thread, (team.rows, team.members)[::order])[::order]
        number = group * team.rows + own
        self._exists = number.within(0, count)
        row = code.index("row", f"min({number}, {count - 1})" if self._exists else number, count)
        super().__init__(kernel, rows, Point(unflatten(row, rows.kept)))
        self._team, self._member = team, code.index("member", member, team.members)
        self._stride = 1 if rows.is_innermost else team.rows
        self._turns, self._turn = ceil_div(rows.length, team.members * team.lanes), Index()
        self._holds = self._turns * team.lanes <= _HELD and not isinstance(
            kernel.anchor.op, ops.Reduce
        )
        load, self._element = self.keep(super().element)
        if self._holds:
            self.each(load)

    def each(self, visit: Callable[[Point], object]) -> None:
        code, rows, (members, _, lanes) = self.kernel.code, self.rows, self._team

        def take(turn: Index) -> None:
            self._turn, position = turn, (turn * members + self._member) * lanes
            with code.when(position.within(0, rows.length)):
                at = code.variable("at", position, rows.length)
                visit(rows.element(Point(self.row.coords, at, lanes), Index.of(at)))

        if self._holds and self._turns <= _FEW_TURNS:
            with code.stores_last():
                for number in range(self._turns):
                    take(Index.of(number))
            return
        whole = rows.length // (members * lanes)
        with code.loop("turn", whole, _HELD if self._holds else _UNROLLED) as turn:
            take(turn)
        if whole < self._turns:
            take(Index.of(whole))

    def element(self, point: Point) -> str:
        return self._element(point)

    def keep(self, term: Term) -> tuple[Term, Term]:
        if not self._holds:
            return term, term
        code, kept = self.kernel.code, self.kernel.code.name("kept")
        code.line(f"{c_type(self.math.dtype, self._team.lanes)} {kept}[{self._turns}];")

        def first(point: Point) -> str:
            code.line(f"{kept}[{self._turn}] = {(value := term(point))};")
            return value

        return first, lambda point: self.math_at(point).let(f"{kept}[{self._turn}]")

    def fold(self, identity: float, combine: Combine, term: Term) -> str:
        m, code = self.math, self.kernel.code
        wide = Math(code, m.dtype, self._team.lanes)
        own = wide.let(wide.number(identity))
        self.each(lambda point: code.line(f"{own} = {combine(wide, own, term(point))};"))
        total = across_lanes(wide, combine, own)
        return folded(m, combine, total, self._thread, self._team.members, self._stride)

    def finish_each(self, term: Term, divisor: str) -> None:
        with self.kernel.code.when(self._exists):
            super().finish_each(term, divisor)

    def once(self) -> list[str]:
        return self._exists + self._member.within(0, 1)


def write(kernel: Fused) -> None:
    space = Rows(kernel)
    if space.is_sequential or space.length <= _SHORT_ROW:
        widest = 1 if space.is_sequential else 0
        pointwise(kernel, space.kept, lambda k, row: write_row(SerialSweep(k, space, row)), widest)
        return
    teams = _ranked_teams(kernel, space)
    legal: dict[tuple[int, ...], Team] = {team: team for team in teams}
    way, count = "along" if space.is_innermost else "across", math.prod(space.kept)
    key = key_of(kernel, f"rows {kernel.anchor.op.label} {way} {count}x{space.length}")
    team = kernel.code.choose(key, lambda: teams, legal.get)
    kernel.code.may_alias = False
    write_row(_TeamSweep(kernel, space, team))

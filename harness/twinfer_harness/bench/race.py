"""Times runtimes in alternating rounds, each in a process of its own.

One runtime's spinning threads would slow the next, and a machine's speed drifts.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from twinfer.errors import TwinferError, UnsupportedError
from twinfer.graph.types import Array
from twinfer_harness.bench.entrants import Setup, create_runner
from twinfer_harness.system.children import Child

_ROUND_SECONDS = 0.8
"""Only the second half counts: a runtime's threads take a while to spread over the cores."""
_SETTLING_SECONDS = 0.1


@dataclass
class Timing:
    outputs: list[Array]
    rounds: list[float] = field(default_factory=list)
    """The median seconds of a run, in each round."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)


class Entrant:
    """A runtime that has loaded a model and run it once, in a process that `stack` ends."""

    def __init__(
        self, stack: ExitStack, runtime: str, setup: Setup, inputs: Mapping[str, Array]
    ) -> None:
        self._child = stack.enter_context(Child())
        self._child.start(_time_rounds, runtime, setup, inputs)
        self.outputs: list[Array] = self._child.receive()

    def round(self) -> float:
        """The median seconds of a run."""
        time.sleep(_SETTLING_SECONDS)
        self._child.send("your turn")
        return float(self._child.receive())


def race(
    runtimes: Sequence[str],
    setup: Setup,
    inputs: Mapping[str, Array],
    rounds: int,
    on_round: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Timing]:
    with ExitStack() as stack:
        entrants = {name: Entrant(stack, name, setup, inputs) for name in runtimes}
        timings = {name: Timing(entrant.outputs) for name, entrant in entrants.items()}
        for done in range(rounds):
            on_round(done, rounds)
            for name, entrant in entrants.items():
                timings[name].rounds.append(entrant.round())
    return timings


def _time_rounds(
    parent: Connection, runtime: str, setup: Setup, inputs: Mapping[str, Array]
) -> None:
    """Send a first run's outputs. Then, at each turn, send the median seconds of a run."""
    try:
        runner = create_runner(runtime, setup, inputs)
        outputs = list(runner(inputs))
    except TwinferError:
        raise
    except Exception as error:
        raise UnsupportedError(f"{runtime} cannot run {setup.model}: {error}") from None
    parent.send(outputs)
    while parent.recv():
        times: list[float] = []
        end = time.perf_counter() + _ROUND_SECONDS
        while (start := time.perf_counter()) < end or not times:
            runner(inputs)
            times.append(time.perf_counter() - start)
        parent.send(statistics.median(times[len(times) // 2 :]))

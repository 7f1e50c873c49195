"""Times runtimes in alternating rounds, each in a process of its own.

One runtime's spinning threads would slow the next, and a machine's speed drifts.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from twinfer.errors import TwinferError, UnsupportedError
from twinfer.graph.types import Array
from twinfer_harness.bench.runtimes import Runner, Setup, create_runner
from twinfer_harness.system import children

_ROUND_SECONDS = 0.8
"""Only the second half counts: a runtime's threads take a while to spread over the cores."""
_SETTLING_SECONDS = 0.1

_entrant: list[tuple[Runner, Mapping[str, Array]]] = []
"""In a worker process, its one runtime."""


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
        self._worker = stack.enter_context(children.worker())
        self.outputs = self._worker.submit(_enter, runtime, setup, inputs).result()

    def round(self) -> float:
        """The median seconds of a run."""
        time.sleep(_SETTLING_SECONDS)
        return self._worker.submit(_round).result()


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


def _enter(runtime: str, setup: Setup, inputs: Mapping[str, Array]) -> list[Array]:
    try:
        runner = create_runner(runtime, setup)
        _entrant.append((runner, inputs))
        return runner(inputs)
    except TwinferError:
        raise
    except Exception as error:
        raise UnsupportedError(f"{runtime} cannot run {setup.model}: {error}") from None


def _round() -> float:
    ((runner, inputs),) = _entrant
    times: list[float] = []
    end = time.perf_counter() + _ROUND_SECONDS
    while (start := time.perf_counter()) < end or not times:
        runner(inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 2 :])

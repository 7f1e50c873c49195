"""Runs checks in a child process, so that a crash or a hang becomes a finding."""

import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Self, TypeVar

import twinfer
from twinfer.compiler.options import Options, options_for
from twinfer.errors import DeviceError
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer.placement.blocks import MemoryStrategy
from twinfer_harness.diffs.check import Watcher, check
from twinfer_harness.diffs.loaded.judged import Judged
from twinfer_harness.diffs.loaded.origins import Origin, check_loaded
from twinfer_harness.results.findings import Finding, Kind
from twinfer_harness.results.result import Result
from twinfer_harness.system.children import Child, ChildDiedError, TaskError
from twinfer_harness.system.host import keep_freed_memory
from twinfer_harness.verdict import Verdict

_T = TypeVar("_T")
_Item = TypeVar("_Item")

STEP_SECONDS = 60.0
LONG_WORK = 10
"""Loading, judging a step and the untraced runs may each take as long as this many steps."""
_KILLED_FROM_OUTSIDE = (-1, -9, -15)
"""The exit codes of SIGHUP, SIGKILL and SIGTERM."""


@dataclass(frozen=True)
class Job:
    """All that one check needs. Every part must pickle."""

    network: Network
    backend: str | Sequence[str] = "opencl"
    """With a list, each layer runs on the first that accepts it."""
    device: str | None = None
    inputs: Mapping[str, Array] | None = None
    seed: int = 0
    precision: str = "float32"
    options: Options | None = None
    """In place of the usual ones for the backend and precision."""
    strategy: MemoryStrategy | None = None
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered around the check, which is how a fault is planted."""
    with_code: bool = False
    arithmetic: str | None = None
    """How the backend computes, if more coarsely than it declares."""
    origin: Origin | None = None
    """Where the network came from, so that what `twinfer.load` makes of that is judged too."""

    @property
    def backends(self) -> tuple[str, ...]:
        return (self.backend,) if isinstance(self.backend, str) else tuple(self.backend)

    def open_backends(self) -> list[twinfer.Backend]:
        return [twinfer.backend(name, self.device) for name in self.backends]

    def options_on(self, backends: Sequence[twinfer.Backend]) -> Options:
        return self.options or options_for(backends, self.precision)

    def run(self, watcher: Watcher = lambda planned, at: None) -> Result:
        """Check the network in this process."""
        with self.context():
            backends = self.open_backends()
            options = self.options_on(backends)

            def judge(network: Network, inputs: Mapping[str, Array] | None) -> Judged:
                outputs: dict[str, Array] = {}
                result = check(
                    network,
                    backends,
                    inputs,
                    seed=self.seed,
                    options=options,
                    arithmetic=self.arithmetic,
                    strategy=self.strategy,
                    with_code=self.with_code,
                    watcher=watcher,
                    on_outputs=outputs.update,
                )
                return Judged(result, outputs)

            if self.origin is None:
                return judge(self.network, self.inputs).result
            return check_loaded(self.origin, self.network, self.inputs, backends, options, judge)


@dataclass(frozen=True)
class _Failure:
    """Why a child gave no result, and how far it had come."""

    description: str
    planned: Result | None
    position: int
    verdict: Verdict = Verdict.DISAGREE
    has_hung: bool = False
    exit_code: int | None = None
    """Of a child that died."""

    def added_to(self, result: Result) -> Result:
        position = min(self.position, len(result.plan.steps) - 1)
        step = result.plan.steps[position]
        message = f"the device {self.description}"
        finding = Finding(
            Kind.VALUE, position, step.nodes, step.tensors[0], message, verdict=self.verdict
        )
        findings = [*result.findings, finding]
        return replace(result, findings=findings, has_hung=self.has_hung)


class Checker:
    """One child serves job after job, and is replaced when it dies."""

    def __init__(self, step_seconds: float = STEP_SECONDS) -> None:
        self.step_seconds = step_seconds
        self._child: Child | None = None

    def run(self, job: Job, progress: Callable[[int, int], None] = lambda done, of: None) -> Result:
        """Check `job`. If the child dies, a new one repeats it before the backend is blamed."""
        ending = self._attempt(job, progress)
        if isinstance(ending, _Failure) and ending.exit_code is not None:
            crash = ending
            ending = self._attempt(job, progress)
            if isinstance(ending, Result):
                return _not_recurring(crash, ending)
        if isinstance(ending, Result):
            return ending
        if ending.planned is None:
            backend = f"backend {job.backends[0]!r}"
            raise DeviceError(f"while loading the model, {backend} {ending.description}")
        return ending.added_to(ending.planned)

    def call(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Call a function that opens a backend. It too is repeated once if the child dies."""
        seconds = self.step_seconds * LONG_WORK
        try:
            with suppress(ChildDiedError):
                return self.child.call(function, *arguments, seconds=seconds)
            self.close()
            return self.child.call(function, *arguments, seconds=seconds)
        except (ChildDiedError, TaskError) as error:
            cause = str(error)
        except TimeoutError:
            cause = f"it hung: it gave no sign of life for {seconds:g} s"
        self.close()
        raise DeviceError(f"while asking the backend what it accepts, {cause}")

    def _attempt(self, job: Job, progress: Callable[[int, int], None]) -> Result | _Failure:
        child = self.child
        planned, position = None, 0
        seconds = patience = self.step_seconds * LONG_WORK
        try:
            child.start(_check, job)
            while True:
                match child.receive(seconds):
                    case Result() as result:
                        return result
                    case ("planned", Result() as result):
                        planned = result
                    case ("step", int() as position) if planned:
                        seconds = self.step_seconds
                        progress(position, len(planned.plan.steps))
                    case ("step", None):
                        seconds = patience
        except TaskError as error:
            description = f"could not be checked: {error}"
            failure = _Failure(description, planned, position, Verdict.INCONCLUSIVE)
        except TimeoutError:
            description = f"hung: it gave no sign of life for {seconds:g} s"
            failure = _Failure(description, planned, position, has_hung=True)
        except ChildDiedError:
            description = f"crashed: {child.cause_of_death}"
            failure = _Failure(description, planned, position, exit_code=child.process.exitcode)
        except KeyboardInterrupt:
            self.close()
            raise
        self.close()
        return failure

    @property
    def child(self) -> Child:
        self._child = self._child or Child()
        return self._child

    def close(self) -> None:
        if self._child:
            child, self._child = self._child, None
            child.close()

    def __enter__(self) -> Self:
        """Start the child, which gets ready while the caller reads its model."""
        self._child = self._child or Child()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class InProcess(Checker):
    """Does the same work with no child, so that a debugger can follow it."""

    def run(self, job: Job, progress: Callable[[int, int], None] = lambda done, of: None) -> Result:
        return job.run()

    def call(self, function: Callable[..., _T], *arguments: object) -> _T:
        return function(*arguments)

    def __enter__(self) -> Self:
        return self


def in_parallel(
    work: Callable[[Checker, _Item], _T],
    items: Iterable[_Item],
    jobs: int,
    step_seconds: float = STEP_SECONDS,
    prepare: Callable[[Checker], None] = lambda checker: None,
) -> Iterator[_T]:
    """Share `items` among `jobs` checkers, each in its own thread. Results come as they finish."""
    waiting, lock, stopped = iter(items), threading.Lock(), threading.Event()
    done: queue.SimpleQueue[_T | Exception | None] = queue.SimpleQueue()

    def next_item() -> _Item | None:
        with lock:
            return None if stopped.is_set() else next(waiting, None)

    def serve() -> None:
        try:
            with Checker(step_seconds) as checker:
                prepare(checker)
                for item in iter(next_item, None):
                    done.put(work(checker, item))
        except Exception as error:
            done.put(error)
        done.put(None)

    for _ in range(jobs):
        threading.Thread(target=serve, daemon=True).start()
    try:
        for _ in range(jobs):
            for result in iter(done.get, None):
                if isinstance(result, Exception):
                    raise result
                yield result
    finally:
        stopped.set()


def _not_recurring(crash: _Failure, repeated: Result) -> Result:
    """The repeated check's result, which says that the first one died.

    A kill from outside says nothing about the backend. Any other death may be a race in it.
    """
    description = f"{crash.description}; that did not recur when the check was repeated"
    note = f"the checking process {description}"
    print(f"twinfer: {note}", file=sys.stderr)
    if crash.exit_code in _KILLED_FROM_OUTSIDE:
        return replace(repeated, incident=note)
    return replace(crash, description=description, verdict=Verdict.INCONCLUSIVE).added_to(repeated)


def _check(parent: Connection, job: Job) -> Result:
    def watch(planned: Result, position: int | None) -> None:
        if position == 0:
            parent.send(("planned", planned))
        parent.send(("step", position))

    keep_freed_memory()
    return job.run(watch)

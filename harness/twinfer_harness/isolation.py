"""Runs checks in a child process, so that a crash or a hang becomes a finding."""

import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self

import twinfer
from twinfer.api.compiled import options_for
from twinfer.compiler.optimize import Options
from twinfer.errors import DeviceError, TwinferError
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer.placement.blocks import MemoryStrategy
from twinfer_harness.diffs.check import Watcher, check
from twinfer_harness.results.findings import Finding, Kind
from twinfer_harness.results.result import Result
from twinfer_harness.system.children import start_server
from twinfer_harness.system.host import too_large
from twinfer_harness.verdict import Verdict

STEP_SECONDS = 60.0
_LONG_WORK = 10
"""Loading, judging a step and the untraced runs may each take as long as this many steps."""
_KILLED_FROM_OUTSIDE = (-1, -9, -15)
"""The exit codes of SIGHUP, SIGKILL and SIGTERM."""


@dataclass(frozen=True)
class Job:
    """All that one check needs. Every part must pickle."""

    network: Network
    backend: str = "opencl"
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

    def run(self, watcher: Watcher = lambda planned, at: None) -> Result:
        """In this process."""
        with self.context():
            backend = twinfer.backend(self.backend, self.device)
            return check(
                self.network,
                backend,
                self.inputs,
                seed=self.seed,
                options=self.options or options_for([backend], self.precision),
                strategy=self.strategy,
                with_code=self.with_code,
                watcher=watcher,
            )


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
        self._step_seconds = step_seconds
        self._child: tuple[BaseProcess, Connection] | None = None
        self._is_used = False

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
            backend = f"backend {job.backend!r}"
            raise DeviceError(f"while loading the model, {backend} {ending.description}")
        return ending.added_to(ending.planned)

    def _attempt(self, job: Job, progress: Callable[[int, int], None]) -> Result | _Failure:
        process, pipe = self._child = self._child or start_server(_serve)
        self._is_used = True
        planned, position = None, 0
        seconds = patience = self._step_seconds * _LONG_WORK
        try:
            pipe.send(job)
            while pipe.poll(seconds):
                match pipe.recv():
                    case ("done", Result() as result):
                        return result
                    case ("failed", TwinferError() as error):
                        raise error
                    case ("planned", Result() as result):
                        planned = result
                    case ("step", int() as position) if planned:
                        seconds = self._step_seconds
                        progress(position, len(planned.plan.steps))
                    case ("step", None):
                        seconds = patience
                    case ("raised", str() as cause):
                        description = f"could not be checked: {cause}"
                        failure = _Failure(description, planned, position, Verdict.INCONCLUSIVE)
                        break
            else:
                description = f"hung: it gave no sign of life for {seconds:g} s"
                failure = _Failure(description, planned, position, has_hung=True)
        except (EOFError, ConnectionError):
            process.join(5)
            description = f"crashed: {_cause(process.exitcode)}"
            failure = _Failure(description, planned, position, exit_code=process.exitcode)
        except KeyboardInterrupt:
            self.close()
            raise
        self.close()
        return failure

    def close(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            if self._is_used:  # Else it may still be starting, and has nothing to finish.
                pipe.close()
                process.join(1)
            process.kill()
            process.join()
            pipe.close()

    def __enter__(self) -> Self:
        """The child starts up while the caller reads its model."""
        self._child = self._child or start_server(_serve)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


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


def _cause(status: int | None) -> str:
    if status is not None and status < 0:
        with suppress(ValueError):
            return f"{signal.Signals(-status).name}, {signal.strsignal(-status)}"
    return f"its process ended with status {status}"


def _serve(pipe: Connection) -> None:
    def watch(planned: Result, position: int | None) -> None:
        try:
            if position == 0:
                pipe.send(("planned", planned))
            pipe.send(("step", position))
        except OSError:
            sys.exit()  # The parent has left.

    def answer(job: Job) -> tuple[str, object]:
        try:
            return "done", job.run(watch)
        except TwinferError as error:
            return "failed", error
        except MemoryError as error:
            return "failed", too_large(error)
        except Exception as error:
            traceback.print_exc()
            return "raised", repr(error)

    with suppress(EOFError, OSError):
        while True:
            pipe.send(answer(pipe.recv()))

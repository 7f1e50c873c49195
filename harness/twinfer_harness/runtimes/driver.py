"""Runs a runtime in a child process, so that its crashes and hangs are results."""

import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from twinfer.errors import ArgumentError, DeviceError
from twinfer.graph.small_types import as_held
from twinfer.graph.types import Array
from twinfer_harness.isolation import LONG_WORK, Checker, InProcess
from twinfer_harness.results.coverage import Coverage
from twinfer_harness.runtimes.base import Request, RunError, Runtime
from twinfer_harness.system.capture import output_into, with_last_words
from twinfer_harness.system.children import ChildDiedError

_LONGEST_MESSAGE = 400
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


@dataclass(frozen=True)
class Run:
    """What came of giving a model to a runtime."""

    outputs: dict[str, Array] = field(default_factory=dict)
    second_outputs: dict[str, Array] | None = None
    """Those of the session's second run, if they have other bits."""
    failure: str = ""
    """Why there are no outputs. It completes a sentence that starts with the runtime's name."""
    is_refusal: bool = False
    """The runtime said in an orderly way that it cannot load the model."""
    device: str = ""
    version: str = ""
    arithmetic: str | None = None
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def ending(self) -> str:
        """The kind of failure, such as `crashed`, `hung` or `failed`."""
        return re.split(r"\W", self.failure)[0]

    @property
    def was_killed(self) -> bool:
        """From outside, which says nothing about the runtime."""
        return bool(re.match("crashed: SIG(HUP|KILL|TERM)", self.failure))

    def is_like(self, other: "Run") -> bool:
        """Whether it would get the same verdict."""
        is_steady = self.second_outputs is None and self.arithmetic == other.arithmetic
        return (
            is_steady and self.coverage == other.coverage and same_bits(self.outputs, other.outputs)
        )


class Driver:
    """Borrows the child of a checker, and counts the runs."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self.runs = 0

    def run(self, runtime: Runtime, request: Request) -> Run:
        self.runs += 1
        seconds = self._checker.step_seconds
        request = replace(request, seconds=seconds)
        if runtime.has_own_process or isinstance(self._checker, InProcess):
            return _run(runtime, request, lambda: None)
        child, patience = self._checker.child, seconds * LONG_WORK
        with tempfile.NamedTemporaryFile(prefix="twinfer-") as stream:
            log = Path(stream.name)
            try:
                child.start(_run_in_child, runtime, request, log)
                while not isinstance(answer := child.receive(patience), Run):
                    patience = seconds
                return answer
            except TimeoutError:
                failure = f"hung: it had not answered after {patience:g} s"
            except ChildDiedError:
                failure = f"crashed: {child.cause_of_death}"
            except KeyboardInterrupt:
                self._checker.close()
                raise
            self._checker.close()
            return Run(failure=with_last_words(failure, log))

    def finer_switches(self, runtime: Runtime, request: Request) -> list[Mapping[str, str]]:
        if runtime.has_own_process:
            return runtime.finer_switches(request)
        try:
            return self._checker.call(runtime.finer_switches, request)
        except DeviceError:
            return []


def _run_in_child(parent: Connection, runtime: Runtime, request: Request, log: Path) -> Run:
    with output_into(log):
        return _run(runtime, request, lambda: parent.send("running"))


def _run(runtime: Runtime, request: Request, on_run: Callable[[], None]) -> Run:
    def outputs() -> dict[str, Array]:
        on_run()
        return _named(request, session.run(_copies(request.inputs)))

    run, is_loaded = Run(), False
    try:
        session = runtime.load(request)
        run = Run(
            device=session.device,
            version=session.version,
            arithmetic=session.arithmetic,
            coverage=session.coverage,
        )
        is_loaded = True
        first = outputs()
        second = outputs() if runtime.keeps_state and not request.has_variables else first
    except (ArgumentError, DeviceError):
        raise
    except RunError as error:
        return replace(run, failure=str(error))
    except Exception as error:
        is_refusal = not is_loaded or isinstance(error, NotImplementedError)
        return replace(run, failure=f"failed: {_summary(error)}", is_refusal=is_refusal)
    return replace(run, outputs=first, second_outputs=None if same_bits(first, second) else second)


def same_bits(some: Mapping[str, Array], others: Mapping[str, Array]) -> bool:
    """Whether `others` has each of `some`."""
    return all(
        name in others and (x.shape, x.tobytes()) == (others[name].shape, others[name].tobytes())
        for name, x in some.items()
    )


def _copies(inputs: Mapping[str, Array]) -> dict[str, Array]:
    """A runtime that writes to its inputs must not change what it is judged against."""
    return {name: np.array(x, order="C") for name, x in inputs.items()}


def _named(request: Request, results: Sequence[Array]) -> dict[str, Array]:
    arrays = [as_held(np.array(x)) for x in results]
    if len(arrays) != len(request.outputs):
        raise RunError(f"gave {len(arrays)} outputs, where the model has {len(request.outputs)}")
    return dict(zip(request.outputs, arrays))


def _summary(error: Exception) -> str:
    """The end of a long message, where a native library's cause follows its call stack."""
    text = " ".join(_COLOURS.sub("", str(error)).split())
    if len(text) > _LONGEST_MESSAGE:
        text = f"... {text[-_LONGEST_MESSAGE:]}"
    return f"{type(error).__name__}: {text}"

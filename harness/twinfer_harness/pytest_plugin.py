"""`pytest --twinfer-backend NAME` runs the conformance suite against an installed backend."""

import argparse
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from twinfer_harness.results.coverage import Coverage

_SUITE = str(Path(__file__).with_name("conformance") / "test_backend.py")
_FUZZ_SEEDS = 50


class _Once(argparse.Action):
    """Stores a value, and refuses another that would silently replace it."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            raise argparse.ArgumentError(self, "it takes one value, and was given two")
        setattr(namespace, self.dest, value)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("twinfer")
    group.addoption(
        "--twinfer-backend",
        metavar="NAME",
        action="append",
        help="run twinfer's suite on this backend; repeat it to say where the rest runs",
    )
    group.addoption("--twinfer-device", metavar="DEVICE", action=_Once, help="the backend's device")
    group.addoption(
        "--twinfer-fuzz",
        metavar="N",
        action=_Once,
        type=int,
        help=f"fuzz seeds in the suite ({_FUZZ_SEEDS})",
    )


def pytest_configure(config: pytest.Config) -> None:
    """The suite joins the paths that the user named, or else takes the place of the default."""
    if not config.getoption("twinfer_backend"):
        return
    if config.option.twinfer_fuzz is None:
        config.option.twinfer_fuzz = _FUZZ_SEEDS
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.args.clear()
    if _SUITE not in config.args:
        config.args.append(_SUITE)
    if not hasattr(config, "workerinput"):  # Under xdist, only the controller sees every case.
        config.pluginmanager.register(_Evidence())


class _Evidence:
    """Counts what ran on the backend under test, and fails a run in which nothing did."""

    def __init__(self) -> None:
        self._cases: list[Coverage] = []
        """For each case that was tried, the steps that were judged."""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        properties: dict[str, Any] = dict(report.user_properties)
        if report.when == "call" and "twinfer_steps" in properties:
            self._cases.append(Coverage(*properties["twinfer_steps"]))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        if self._cases and not session.testsfailed and not self._cases_judged():
            # A report of its own, so that the exit status, the terminal and JUnit all show it.
            name = "something_ran_on_the_backend"
            cause = f"{self._summary()}, so nothing was tested"
            report = pytest.TestReport(
                f"twinfer::{name}", ("twinfer", None, name), {}, "failed", cause, "call"
            )
            session.config.hook.pytest_runtest_logreport(report=report)
        return result

    # The quotes keep the plugin loadable under pytest 8.2, which does not export that class.
    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._cases:
            terminalreporter.write_line(f"twinfer: {self._summary()}")

    def _cases_judged(self) -> int:
        return sum(case.on_backend > 0 for case in self._cases)

    def _summary(self) -> str:
        steps = Coverage.of_all(self._cases).describe("the backend under test")
        return f"{steps}, in {self._cases_judged()} of {len(self._cases)} cases"

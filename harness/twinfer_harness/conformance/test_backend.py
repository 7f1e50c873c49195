"""What every backend must pass. A case that the backend refuses is skipped, with the reason."""

from collections.abc import Iterator

import pytest

import twinfer
from twinfer_harness.conformance import node_tests
from twinfer_harness.conformance.cases import CASES
from twinfer_harness.isolation import Checker, Job
from twinfer_harness.reports.report import as_lines
from twinfer_harness.search.fuzz.generator import fuzz_case
from twinfer_harness.state_machine import run_state_diff
from twinfer_harness.verdict import Verdict

Choice = tuple[str, str | None]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("twinfer_fuzz")))


@pytest.fixture(scope="module")
def choice(pytestconfig: pytest.Config) -> Choice:
    name, device = (
        pytestconfig.getoption("twinfer_backend"),
        pytestconfig.getoption("twinfer_device"),
    )
    twinfer.backend(name, device)
    return name, device


@pytest.fixture(scope="module")
def checker() -> Iterator[Checker]:
    with Checker() as opened:
        yield opened


def _require_agreement(checker: Checker, job: Job, name: str, may_be_open: bool) -> None:
    try:
        result = checker.run(job)
    except twinfer.UnsupportedError as error:
        pytest.skip(str(error))
    if result.verdict is Verdict.INCONCLUSIVE and may_be_open:
        pytest.skip(f"inconclusive: {result.findings[0].message}")
    if result.verdict is not Verdict.AGREE:
        command = f"pytest --twinfer-backend {job.backend} -k '{name}'"
        pytest.fail("\n".join(as_lines(result, name, command)), pytrace=False)


def test_state_machine(choice: Choice) -> None:
    run_state_diff(lambda: twinfer.backend(*choice))


@pytest.mark.parametrize("family", CASES)
def test_kernel_family(family: str, choice: Choice, checker: Checker) -> None:
    _require_agreement(checker, Job(CASES[family](), *choice), family, may_be_open=False)


def test_fuzzed_graph(seed: int, choice: Choice, checker: Checker) -> None:
    network, inputs = fuzz_case(seed)
    job = Job(network, *choice, inputs)
    _require_agreement(checker, job, f"test_fuzzed_graph[{seed}]", may_be_open=True)


@pytest.mark.parametrize(
    "name",
    [name for name, case in node_tests.node_tests().items() if node_tests.is_selected(case)],
)
def test_onnx_node(name: str, choice: Choice) -> None:
    result = node_tests.run_case(node_tests.node_tests()[name], *choice)
    if result.outcome is node_tests.Outcome.REFUSED:
        pytest.skip(result.cause)
    assert result.outcome is node_tests.Outcome.PASSED, result.cause

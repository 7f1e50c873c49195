"""What every backend must pass. A case that the backend refuses is skipped, with the reason."""

import shlex
from collections.abc import Callable, Iterator

import pytest

import twinfer
from twinfer_harness.conformance import node_tests
from twinfer_harness.conformance.cases import CASES
from twinfer_harness.diffs.coverage import under_test
from twinfer_harness.inputs.noise import noise
from twinfer_harness.inputs.sketch import trivial_network
from twinfer_harness.isolation import Checker, Job
from twinfer_harness.reports.report import as_lines
from twinfer_harness.results.coverage import Coverage
from twinfer_harness.search.case import Case
from twinfer_harness.search.fuzz.accepted import first_accepted, fuzz_job
from twinfer_harness.state_machine import run_state_diff
from twinfer_harness.verdict import Verdict


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("twinfer_fuzz")))


@pytest.fixture(scope="module")
def template(pytestconfig: pytest.Config) -> Job:
    """The chosen backends and device, for each case to put its network in."""
    backends = pytestconfig.getoption("twinfer_backend")
    job = Job(trivial_network(), backends, pytestconfig.getoption("twinfer_device"))
    job.open_backends()
    return job


@pytest.fixture(scope="module")
def checker() -> Iterator[Checker]:
    with Checker() as opened:
        yield opened


def test_state_machine(template: Job) -> None:
    run_state_diff(lambda: under_test(template.open_backends()))


@pytest.mark.parametrize("family", CASES)
def test_kernel_family(
    family: str, template: Job, checker: Checker, request: pytest.FixtureRequest
) -> None:
    network = CASES[family]()
    # Plain noise, because inputs that suit a logarithm would leave every function's other half out.
    case = Case(network, noise(network, 0))
    _require_agreement(request, checker, lambda: checker.call(first_accepted, template, [case]))


def test_fuzzed_graph(
    seed: int, template: Job, checker: Checker, request: pytest.FixtureRequest
) -> None:
    _require_agreement(
        request, checker, lambda: checker.call(fuzz_job, template, seed), may_be_inconclusive=True
    )


@pytest.mark.parametrize(
    "name",
    [name for name, case in node_tests.node_tests().items() if node_tests.is_selected(case)],
)
def test_onnx_node(name: str, template: Job, request: pytest.FixtureRequest) -> None:
    result = node_tests.run_case(node_tests.node_tests()[name], template.backends, template.device)
    _record(request, result.coverage)
    if result.outcome is node_tests.Outcome.REFUSED:
        pytest.skip(result.cause)
    if result.outcome is node_tests.Outcome.WRONG:
        pytest.fail(f"{result.cause}\n  again:  {_command(request)}", pytrace=False)


def _require_agreement(
    request: pytest.FixtureRequest,
    checker: Checker,
    make_job: Callable[[], Job],
    may_be_inconclusive: bool = False,
) -> None:
    try:
        result = checker.run(make_job())
    except twinfer.UnsupportedError as error:
        _record(request, Coverage())
        pytest.skip(str(error))
    if result.verdict is Verdict.INCONCLUSIVE and may_be_inconclusive:
        _record(request, Coverage())
        pytest.skip(f"inconclusive: {result.findings[0].message}")
    _record(request, result.coverage)
    if result.verdict is not Verdict.AGREE:
        lines = as_lines(result, request.node.name, _command(request))
        pytest.fail("\n".join(lines), pytrace=False)


def _record(request: pytest.FixtureRequest, coverage: Coverage) -> None:
    """Tell the plugin what was judged. A test's properties reach it from xdist's workers too."""
    request.node.user_properties.append(("twinfer_steps", tuple(coverage)))


def _command(request: pytest.FixtureRequest) -> str:
    """The command that runs this test again."""
    option = request.config.getoption
    words = ["pytest"]
    for backend in option("twinfer_backend"):
        words += ["--twinfer-backend", backend]
    if option("twinfer_device"):
        words += ["--twinfer-device", option("twinfer_device")]
    words += ["--twinfer-fuzz", str(option("twinfer_fuzz")), "-k", request.node.name]
    return shlex.join(words)

"""`pytest --twinfer-backend NAME` runs the conformance suite against an installed backend."""

from pathlib import Path

import pytest

_SUITE = str(Path(__file__).with_name("conformance") / "test_backend.py")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("twinfer")
    group.addoption("--twinfer-backend", metavar="NAME", help="run twinfer's suite on this backend")
    group.addoption("--twinfer-device", metavar="DEVICE", help="the backend's device")
    group.addoption(
        "--twinfer-fuzz", metavar="N", type=int, default=50, help="fuzz seeds in the suite (50)"
    )


def pytest_configure(config: pytest.Config) -> None:
    """The suite joins the paths that the user named, or else takes the place of the default."""
    if not config.getoption("twinfer_backend"):
        return
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.args.clear()
    if _SUITE not in config.args:
        config.args.append(_SUITE)

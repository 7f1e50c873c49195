"""What an adapter for another runtime implements."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

from twinfer.errors import ArgumentError, DeviceError
from twinfer.graph.types import Array, TensorType
from twinfer_harness.results.coverage import Coverage

ONNX, TFLITE = ".onnx", ".tflite"


class RunError(Exception):
    """The runtime failed on a model. The message completes a sentence that starts with its name."""


@dataclass(frozen=True)
class Request:
    """A model for a runtime to load. Its inputs and outputs are in the file's order."""

    path: Path
    inputs: Mapping[str, Array]
    outputs: Mapping[str, TensorType | None]
    """A type is None for the result of an operator that twinfer lacks."""
    has_variables: bool = False
    """Its second run rightly differs from its first."""
    seconds: float | None = None
    """After this long a run counts as hung."""


@dataclass(frozen=True)
class Session:
    """A model that a runtime has loaded."""

    run: Callable[[Mapping[str, Array]], Sequence[Array]]
    """Gives the outputs in the file's order."""
    device: str = ""
    version: str = ""
    arithmetic: str | None = None
    """As `--arithmetic` spells it, if the runtime reports one."""
    coverage: Coverage = field(default_factory=Coverage)
    """How much of the model runs on the device, if the runtime may keep the rest to itself."""


@dataclass(frozen=True)
class Runtime(ABC):
    """A runtime with its settings. It must pickle, and imports its library only in `load`."""

    name: str
    options: Mapping[str, str] = field(default_factory=dict)
    device: str | None = None

    formats: ClassVar[tuple[str, ...]] = (ONNX, TFLITE)
    module: ClassVar[str | None] = None
    """What twinfer's extra of the runtime's name installs."""
    needs_fixed_shapes: ClassVar[bool] = False
    keeps_state: ClassVar[bool] = True
    """A session's second run may differ from its first, so both are judged."""
    has_own_process: ClassVar[bool] = False
    """Its crashes and hangs cannot take the caller along, so it needs no child."""

    @abstractmethod
    def load(self, request: Request) -> Session:
        """Raises `ArgumentError` for a bad option, and `DeviceError` for a missing device.

        Any other exception means that the runtime refuses the model.
        """

    @property
    def any_rounding(self) -> bool:
        """Whether its quantised kernels have rounding rules of their own."""
        return False

    def unoptimised(self) -> Self | None:
        """The same runtime with its plainest kernels, and without rewrites."""
        return None

    def switches(self) -> Iterator[Mapping[str, str]]:
        """Options that each turn one mechanism off."""
        yield from ()

    def finer_switches(self, request: Request) -> list[Mapping[str, str]]:
        """Like `switches`, for the single optimisers that may rewrite this model."""
        return []

    def script(self) -> str:
        """Python that defines `run(path, inputs)`, a list of outputs, and needs no twinfer."""
        return (
            "def run(path, inputs):\n"
            '    raise NotImplementedError("load the model here, and return its outputs")\n'
        )

    def with_options(self, options: Mapping[str, str]) -> Self:
        return replace(self, options={**self.options, **options})

    @property
    def is_installed(self) -> bool:
        return self.module is None or importlib.util.find_spec(self.module) is not None

    def require_installed(self) -> None:
        if not self.is_installed:
            raise DeviceError(f"{self.name} is not installed; pip install 'twinfer[{self.name}]'")

    @property
    def flags(self) -> list[str]:
        """The words that choose it again on the command line."""
        flags = ["--backend", self.name]
        if self.device:
            flags += ["--device", self.device]
        for key, value in self.options.items():
            flags += ["--option", f"{key}={value}"]
        return flags

    def choice(self, key: str, choices: Collection[str], default: str) -> str:
        """An option that has one of a few values."""
        value = self.options.get(key, default)
        if value not in choices:
            raise ArgumentError(f"--option {key} is one of {', '.join(choices)}, not {value!r}")
        return value

    def count(self, key: str) -> int | None:
        """An option that is a whole number."""
        value = self.options.get(key)
        if value is not None and not (value.isdecimal() and len(value) < 10):
            raise ArgumentError(f"--option {key} is a whole number, not {value!r}")
        return None if value is None else int(value)

    def prefixed(self, prefix: str) -> dict[str, str]:
        """The options that start with `prefix`, without it."""
        own = (key for key in self.options if key.startswith(prefix))
        return {key.removeprefix(prefix): self.options[key] for key in own}

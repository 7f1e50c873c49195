"""A Python function of a model's path and its inputs."""

import inspect
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinfer.errors import ArgumentError
from twinfer.graph.types import Array
from twinfer_harness.runtimes.base import Request, RunError, Runtime, Session
from twinfer_harness.system.text import listed


@dataclass(frozen=True)
class Function(Runtime):
    """The options are its keyword arguments. It returns a list of the outputs, or a mapping."""

    target: str | Callable[..., Any] = ""
    """The function, `module:function` or `file.py:function`."""

    def load(self, request: Request) -> Session:
        function = _resolved(self.target) if isinstance(self.target, str) else self.target
        try:
            inspect.signature(function).bind(request.path, request.inputs, **self._keywords)
        except TypeError as error:
            raise ArgumentError(f"{self.name} does not take these arguments: {error}") from None

        def run(inputs: Mapping[str, Array]) -> list[Array]:
            results = function(str(request.path), dict(inputs), **self._keywords)
            if isinstance(results, np.ndarray):
                return [results]
            if not isinstance(results, Mapping):
                return list(map(np.asarray, results))
            if missing := [name for name in request.outputs if name not in results]:
                raise RunError(f"gave no output {listed(missing)}")
            return [np.asarray(results[name]) for name in request.outputs]

        return Session(run, self.device or "")

    def script(self) -> str:
        if not isinstance(self.target, str):
            return super().script()
        place, _, name = self.target.rpartition(":")
        if place.endswith(".py"):
            module, found = "runpy", f"runpy.run_path({os.path.abspath(place)!r})[{name!r}]"
        else:
            module, found = "pkgutil", f"pkgutil.resolve_name({self.target!r})"
        return (
            "def run(path, inputs):\n"
            f"    import {module}\n\n"
            "    sys.path.append(os.getcwd())\n"
            f"    results = {found}(path, inputs, **{self._keywords!r})\n"
            "    if isinstance(results, dict):\n"
            "        return [results[name] for name in OUTPUTS]\n"
            "    return [results] if isinstance(results, np.ndarray) else results\n"
        )

    @property
    def _keywords(self) -> dict[str, str]:
        return {**self.options, "device": self.device} if self.device else {**self.options}


def _resolved(target: str) -> Callable[..., Any]:
    place, _, name = target.rpartition(":")
    is_file = place.endswith(".py")
    folder = os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        found = runpy.run_path(place)[name] if is_file else pkgutil.resolve_name(target)
    except Exception as error:
        raise ArgumentError(f"cannot load the function {target}: {error!r}") from None
    if not callable(found):
        raise ArgumentError(f"{target} is not a function")
    return found  # type: ignore[no-any-return]

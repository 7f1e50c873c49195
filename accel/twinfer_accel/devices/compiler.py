"""Turns sources into programs: from the cache, or else by building them, several at once."""

import json
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

import pyopencl as cl

from twinfer.errors import DeviceError
from twinfer_accel.devices import linker, second_build
from twinfer_accel.devices.builders import builders, child_python
from twinfer_accel.devices.cache import ProgramCache
from twinfer_accel.devices.discovery import DeviceEntry, list_devices
from twinfer_accel.devices.identity import build_options, cache_key
from twinfer_accel.devices.pocl_files import PoclFiles
from twinfer_accel.devices.program import Program, TeamProgram
from twinfer_accel.devices.scratch import require_room
from twinfer_accel.kernels.cpu import team

_Names = tuple[str, ...]

_in_pocl = threading.Lock()
"""All of PoCL's devices build in one folder."""


class Compiler:
    """`is_team` says that each source ends in a CPU's team."""

    def __init__(self, entry: DeviceEntry, queue: cl.CommandQueue, is_team: bool) -> None:
        self._entry, self._queue, self._is_team = entry, queue, is_team
        self._context, self._cache = queue.context, ProgramCache()
        self._options = build_options(entry)
        # A child cannot launch PoCL's other kernels, and so could not make their machine code.
        self.builders = builders() if is_team or entry.kind == "gpu" else 1

    def programs(self, sources: Mapping[_Names, str]) -> dict[_Names, Program]:
        """For each source, under the names of its kernels."""
        ready: dict[_Names, Program] = {}
        missing = [
            names for names, source in sources.items() if not self._cache.has(self._key(source))
        ]
        for start in range(0, len(missing), self.builders):
            own, *others = missing[start : start + self.builders]
            if not self._cache.is_writable():
                others = []
            if self._entry.is_pocl:
                linker.require(self._entry)
            with ExitStack() as stack:
                children = []
                for names in others:
                    with suppress(OSError):
                        device = list_devices().index(self._entry)
                        order = [device, sources[names], names, self._is_team]
                        children.append(stack.enter_context(child_python(__name__, order)))
                ready[own] = self.program(sources[own], own)
                for running in children:
                    running.communicate()
        # If a child has failed, building here either works or says why not.
        return {x: ready.get(x) or self.program(source, x) for x, source in sources.items()}

    def program(self, source: str, names: Sequence[str]) -> Program:
        if not self._entry.is_pocl:
            built = self._from_binary(source)
            return Program(lambda: built, names)
        files = PoclFiles(self._cache, self._key(source))
        with _in_pocl:
            files.restore([team.NAME] if self._is_team else names)
        if not self._is_team:
            built = self._from_files(source, files)
            return Program(lambda: built, names, files.keep)
        program = TeamProgram(lambda: self._from_files(source, files), names)
        program.code = files.machine_code()
        if program.code is None:
            program.introduce(self._queue)
            files.keep(team.NAME)
            if program.code:
                files.keep_offsets(program.code)
        return program

    def _from_files(self, source: str, files: PoclFiles) -> cl.Program:
        with _in_pocl, files.building():
            if not files.is_complete:
                linker.require(self._entry)
            return self.from_source(source, files.is_complete)

    def from_source(self, source: str, is_cached: bool = False) -> cl.Program:
        """Build a source. A cached one may be in the background, so it sets no warning filter."""
        if self._entry.is_pocl:
            require_room()
        with self._building(source), nullcontext() if is_cached else _quietly():
            # Given a bare program, PyOpenCL leaves out its own cache, which is pickled.
            program = cl.Program(cl._cl._Program(self._context, source))
            program.build(self._options)
            return second_build.completed(program, source, self._options)

    def _from_binary(self, source: str) -> cl.Program:
        key = self._key(source)
        if binary := self._cache.read(key):
            with suppress(cl.Error), _quietly():
                program = cl.Program(self._context, [self._entry.handle], [binary])
                program.build(self._options)
                return program
        program = self.from_source(source)
        with suppress(cl.Error):
            if self._entry.kind != "oclgrind" and (binary := program.binaries[0]):
                self._cache.write(key, bytes(binary))
        return program

    def _key(self, source: str) -> str:
        return cache_key(self._entry, source)

    @contextmanager
    def _building(self, source: str) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            kept = self._cache.keep_failed(self._key(source), source) or "a program"
            raise DeviceError(f"{self._entry.name} cannot build {kept}: {error}") from error


def _quietly() -> AbstractContextManager[None]:
    return warnings.catch_warnings(action="ignore", category=cl.CompilerWarning)


def _build_for_parent() -> None:
    """Fill the cache with one program, as a child of `Compiler.programs`."""
    device, source, names, is_team = json.load(sys.stdin)
    entry = list_devices()[device]
    compiler = Compiler(entry, cl.CommandQueue(cl.Context([entry.handle])), is_team)
    linker.trust(entry)
    compiler.program(source, names)
    if not entry.is_pocl:
        # A driver whose binary is not yet machine code, as NVIDIA's, now caches the rest too.
        compiler.program(source, names)


if __name__ == "__main__":
    _build_for_parent()

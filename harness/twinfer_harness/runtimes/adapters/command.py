"""Any program, which reads and writes its tensors as files."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from twinfer.errors import ArgumentError, TwinferError
from twinfer.graph.types import Array, TensorType
from twinfer_harness.inputs.reading import read_entries
from twinfer_harness.runtimes.base import Request, RunError, Runtime, Session
from twinfer_harness.system.capture import with_last_words
from twinfer_harness.system.children import cause_of_death

_PLACES = re.compile(r"\{(model|inputs|outputs)\}")
_REFUSAL = 77
"""The exit status for a model that a program does not support. Test drivers take it as a skip."""
_EXAMPLE = '--option "run=./runner {model} {inputs} {outputs}"'


class Command(Runtime):
    needs_fixed_shapes = True
    keeps_state = False
    has_own_process = True

    def load(self, request: Request) -> Session:
        return Session(partial(self._run, request), self._words[0])

    def script(self) -> str:
        return (
            "def run(path, inputs):\n"
            "    import subprocess\n"
            "    import tempfile\n\n"
            "    with tempfile.TemporaryDirectory() as given, "
            "tempfile.TemporaryDirectory() as taken:\n"
            "        for at, x in enumerate(inputs.values()):\n"
            '            np.save(f"{given}/{at}.npy", x)\n'
            '            x.tofile(f"{given}/{at}.bin")\n'
            f"        words = {self._words!r}\n"
            '        for key, place in ("model", path), ("inputs", given), ("outputs", taken):\n'
            '            words = [word.replace("{" + key + "}", place) for word in words]\n'
            "        subprocess.run(words, check=True)\n"
            "        return [\n"
            '            np.load(f"{taken}/{at}.npy")\n'
            '            if os.path.exists(f"{taken}/{at}.npy")\n'
            '            else np.fromfile(f"{taken}/{at}.bin", y.dtype).reshape(y.shape)\n'
            "            for at, y in enumerate(EXPECTED)\n"
            "        ]\n"
        )

    @property
    def _words(self) -> list[str]:
        if self.device or set(self.options) != {"run"}:
            raise ArgumentError(f"the backend command takes only {_EXAMPLE}")
        try:
            words = shlex.split(self.options["run"])
        except ValueError as error:
            raise ArgumentError(f"cannot split --option run into words: {error}") from None
        if not any("{outputs}" in word for word in words):
            raise ArgumentError(f"the command must name the folder for its outputs: {_EXAMPLE}")
        return words

    def _run(self, request: Request, inputs: Mapping[str, Array]) -> list[Array]:
        with tempfile.TemporaryDirectory(prefix="twinfer-") as scratch:
            given, taken, log = (Path(scratch, name) for name in ("inputs", "outputs", "log"))
            given.mkdir()
            taken.mkdir()
            for at, x in enumerate(inputs.values()):
                np.save(given / f"{at}.npy", np.asarray(x, order="C"))
                x.tofile(given / f"{at}.bin")
            places = {"model": request.path.absolute(), "inputs": given, "outputs": taken}
            words = [_PLACES.sub(lambda key: str(places[key[1]]), word) for word in self._words]
            try:
                _execute(words, log, request.seconds)
                return [_output(taken, *entry) for entry in enumerate(request.outputs.values())]
            except NotImplementedError as error:
                raise NotImplementedError(with_last_words(str(error), log)) from None
            except RunError as error:
                raise RunError(with_last_words(str(error), log)) from None


def _execute(words: list[str], log: Path, seconds: float | None) -> None:
    """The program gets a process group, so that whatever it starts ends with it."""
    with log.open("wb") as stream:
        try:
            process = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, process_group=0
            )
        except OSError as error:
            raise ArgumentError(f"cannot start {words[0]}: {error.strerror}") from None
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        raise RunError(f"hung: it had not ended after {seconds:g} s") from None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if status < 0:
        raise RunError(f"crashed: {cause_of_death(status)}")
    if status == _REFUSAL:
        raise NotImplementedError(f"it ended with status {status}")
    if status:
        raise RunError(f"failed: it ended with status {status}")


def _output(folder: Path, at: int, tensor: TensorType | None) -> Array:
    array, raw = folder / f"{at}.npy", folder / f"{at}.bin"
    if array.is_file():
        try:
            (entry,) = read_entries(str(array))
        except (TwinferError, ValueError) as error:
            cause = str(error).replace(f"{folder}{os.sep}", "")
            raise RunError(f"wrote a damaged output: {cause}") from None
        return np.asarray(entry.value)
    if not raw.is_file() or tensor is None:
        raise RunError(f"wrote no output {array.name}" + (f" or {raw.name}" if tensor else ""))
    if (size := raw.stat().st_size) != tensor.nbytes:
        raise RunError(f"wrote {size:,} bytes to {raw.name}, where {tensor} has {tensor.nbytes:,}")
    return tensor.read(raw.read_bytes()).copy()

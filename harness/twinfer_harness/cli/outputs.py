"""Decides, before the work starts, whether a command may write where it is told to."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path

from twinfer.errors import ArgumentError
from twinfer.importers import model_files
from twinfer_harness.inputs.reading import files_of
from twinfer_harness.system.destinations import STDOUT, FileKind
from twinfer_harness.system.files import require_writable


@contextmanager
def destinations(
    paths: Mapping[FileKind, Path | None],
    models: Sequence[str],
    inputs: Sequence[str] | None = None,
) -> Iterator[None]:
    """Around a command that writes `paths`. If one is `-`, what it says goes to stderr."""
    require_destinations(paths, models, inputs)
    with redirect_stdout(sys.stderr) if STDOUT in paths.values() else nullcontext():
        yield


def require_destinations(
    paths: Mapping[FileKind, Path | None],
    models: Sequence[str],
    inputs: Sequence[str] | None = None,
) -> None:
    """Refuse a path that cannot be written, or that holds something which must not be lost."""
    given = {kind: path for kind, path in paths.items() if path}
    places = [os.path.realpath(path) for path in given.values()]
    sources = []
    if any(map(os.path.isfile, places)):  # Finding a model's external weights takes a read of it.
        sources += [file for model in models for file in model_files(model)]
        sources += [file for spec in inputs or () for file in files_of(spec)]
    for (kind, path), place in zip(given.items(), places):
        require_writable(path, kind, sources)
        if places.count(place) > 1 and not path.is_char_device():
            raise ArgumentError(f"cannot write {path}: two options name it")

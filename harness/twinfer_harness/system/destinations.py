"""What a path holds before a command writes there.

This runs before anything slow is imported, so it uses only the standard library.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

STDOUT = Path("-")
_HEAD_BYTES = 2**16


@dataclass(frozen=True)
class FileKind:
    """A kind of file that a command writes. Only a file of the same kind may be replaced."""

    name: str
    pattern: bytes
    """A regular expression that is found near the start of every such file."""

    def is_at(self, path: Path) -> bool:
        with path.open("rb") as stream:
            return bool(re.search(self.pattern, stream.read(_HEAD_BYTES)))


JSON_REPORT = FileKind("a JSON report", rb'(?s)\A\s*[\[{](?=.*"format_version":).*"verdict": *"')
JUNIT_REPORT = FileKind("a JUnit report", rb"\A\s*(<\?xml[^>]*>\s*)?<testsuite")
HTML_REPORT = FileKind("an HTML report", rb"(?s)\A\s*<!DOCTYPE html>.*<title>twinfer \w+</title>")
NPY = FileKind("a .npy array", rb"\A\x93NUMPY")
NPZ = FileKind("a .npz file of arrays", rb"(?s)\APK\x03\x04.{26}[^\0]+\.npy")
REDUCED_TEST = FileKind("a test that `twinfer reduce` wrote", rb'\A"""Written by `twinfer reduce`')
REDUCED_MARK = "twinfer reduce"
REDUCED_MODEL = FileKind("a model that `twinfer reduce` wrote", REDUCED_MARK.encode())
PLACED_TABLE = FileKind(
    "a table of buffers with offsets", rb"(?im)^(?=.*\blower\b)(?=.*\bupper\b).*\boffset\b"
)
SELF_CHECKED = FileKind("a file that is read first", b"")
"""A baseline or a tuning file. Its reader carries its entries over, and objects to any other."""


def standard_stream(path: Path) -> int | None:
    """The descriptor of stdout or stderr, if `path` is one. A log there must not be replaced."""
    if path == STDOUT:
        return 1
    for descriptor in 1, 2:
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None

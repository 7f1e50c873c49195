"""One model file's entries in the cache.

A *header* says what the file declares, and where the cache has a copy of what was parsed from it,
which serves for shapes that are not compiled yet. A *plan* is one compiled network.
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from twinfer.api.compiled import CompiledModel
from twinfer.api.stored.codec import decode, encode
from twinfer.api.stored.packs import Packs, Place
from twinfer.api.stored.plans import record_of, restored
from twinfer.backends.base import Backend
from twinfer.backends.plan import Plan
from twinfer.backends.weights import Weights
from twinfer.cache_folder import CacheFolder, code_digest, megabytes
from twinfer.compiler.assignment import OptimizedNetwork
from twinfer.compiler.options import Options
from twinfer.errors import ModelError
from twinfer.graph.network import Network, Signature
from twinfer.graph.types import Shape
from twinfer.importers.arguments import Arguments
from twinfer.importers.files import Part, read_external, regular_size
from twinfer.importers.lengths.served import Padding
from twinfer.importers.limits import Limits
from twinfer.importers.shapes import DeclaredShape, Shapes, ShapeSource
from twinfer.importers.sources import ParsedFile, Reader, file_reader, parse_file

_DEFAULT_MEGABYTES = 4096
_COPIES = 3
"""A model is cached only if this many copies would fit: parsed, packed, and room to spare."""
_CONSULTED = 4
"""The plans of other shapes, in which a new one looks for its weights."""


class ModelCache(CacheFolder):
    mode = 0o700
    """It holds weights, which may be secret."""

    def __init__(self) -> None:
        default = megabytes("TWINFER_CACHE_MB", _DEFAULT_MEGABYTES)
        super().__init__("twinfer-models", megabytes("TWINFER_MODEL_CACHE_MB", default), "models")


@dataclass(frozen=True)
class Header:
    declared: dict[str, DeclaredShape]
    signature: Signature
    external: dict[Part, str]
    """The digest of each part of another file that the model reads."""
    is_onnx: bool
    names: list[str]
    places: list[Place]
    """Of the parsed model, and then of its data under those names."""


@dataclass(frozen=True)
class Restored:
    optimized: OptimizedNetwork
    plan: Plan
    padding: Padding | None


class StoredModel:
    """The entries for the file at `path` as it is now, compiled by `backend` with `options`."""

    def __init__(
        self,
        folder: CacheFolder,
        path: str,
        backend: Backend,
        options: Options,
        limits: Limits,
        signature: str | None,
    ) -> None:
        self._folder, self._name, self._path = folder, path, Path(path).absolute()
        self._backend, self._options = backend, options
        self._limits, self._signature = limits, signature
        versions = code_digest(Path(__file__).parents[2]), np.__version__, version("onnx")
        # As JSON, a precision has one spelling, whatever kind of string it is.
        choices = json.dumps([asdict(options), asdict(limits), signature], default=sorted)
        self._settings = versions, backend.cache_identity(), choices
        with self._path.open("rb") as file:
            self._digest = hashlib.file_digest(file, "sha256").hexdigest()
        self._external: dict[Part, str] = {}
        self._weights, self._copy = Packs(folder), Packs(folder)
        self._header: Header | None = None
        self._parsed: ParsedFile | None = None
        self._reader: Reader | None = None

    @classmethod
    def of(
        cls, path: str, backend: Backend, options: Options, limits: Limits, signature: str | None
    ) -> Self | None:
        """None if the model is not cached. Reading it then says whether it is at fault."""
        folder = ModelCache()
        with contextlib.suppress(ModelError, OSError):
            size = regular_size(Path(path))
            fits = 0 < size <= min(folder.limit // _COPIES, limits.max_total_bytes)
            if fits and backend.cache_identity() and folder.is_writable():
                return cls(folder, path, backend, options, limits, signature)
        return None

    def find_header(self, given: Shapes) -> Header | None:
        """What an earlier load with these shapes kept, if all its files are unchanged."""
        header: Header | None = self._entry(self._header_key(given))
        with contextlib.suppress(ModelError, OSError, ValueError):
            if header and all(map(self._is_unchanged, header.external.items())):
                self._copy.open(header.places[0].pack)
                self._header, self._external = header, dict(header.external)
        return self._header

    def parse(self) -> Reader:
        """Read the file itself."""
        self._parsed = parse_file(self._name, self._limits, self._note_read)
        return self._reader_of(self._parsed)

    def keep_header(
        self, given: Shapes, declared: Mapping[str, DeclaredShape], signature: Signature
    ) -> bool:
        """Keep what `parse` found. Returns whether the cache took it, and `read` can be used."""
        parsed, self._parsed = self._parsed, None
        assert parsed is not None
        pieces = None if signature.variables else parsed.as_bytes()
        if pieces is None or sum(map(len, pieces)) > self._folder.limit // _COPIES:
            return False
        places = self._copy.store([np.frombuffer(piece, np.uint8) for piece in pieces])
        if places is None:
            return False
        external, names = dict(self._external), list(parsed.data)
        header = Header(dict(declared), signature, external, parsed.is_onnx, names, places)
        with contextlib.suppress(OSError, ValueError):
            self._copy.open(places[0].pack)
            self._header = header
            self._folder.write(self._header_key(given), encode(header))
        return self._header is not None

    def read(self, shapes: ShapeSource, arguments: Arguments | None = None) -> Network:
        """Import the model as it was when it was loaded."""
        self._reader = self._reader or self._reader_of(self._parsed_again())
        return self._reader(shapes, arguments)

    def release(self) -> None:
        """Give up the pages of the parsed model, which only a compilation reads."""
        self._copy.release()

    def find_padded(self, shapes: Mapping[str, Shape], weights: Weights) -> Restored | None:
        for key in self._folder.keys(self._plan_key("padded")):
            head = self._entry(key)
            if head and head[0].match(shapes) and (found := self._restored(key, weights)):
                return found
        return None

    def has_padded(self, padding: Padding) -> bool:
        return self._folder.has(self._plan_key("padded", padding.origin))

    def find(self, shapes: Mapping[str, Shape], weights: Weights) -> Restored | None:
        """The plan for just these shapes."""
        return self._restored(self._plan_key("exact", shapes), weights)

    def cannot_pad(self, shapes: Mapping[str, Shape]) -> bool:
        """Whether an earlier import could follow none of these lengths."""
        return self._folder.has(self._plan_key("unpadded", shapes))

    def keep_unpadded(self, shapes: Mapping[str, Shape]) -> None:
        self._folder.write(self._plan_key("unpadded", shapes), b"")

    def keep(self, model: CompiledModel, padding: Padding | None = None) -> None:
        others = [key for x in ("padded", "exact") for key in self._folder.keys(self._plan_key(x))]
        for head in filter(None, map(self._entry, others[:_CONSULTED])):
            self._weights.note(head[1])
        record, arrays = record_of(model)
        if (places := self._weights.store(arrays)) is None:
            return
        if padding:
            key = self._plan_key("padded", padding.origin)
        else:
            key = self._plan_key("exact", {name: x.shape for name, x in model.inputs.items()})
        body = encode(record)
        name = hashlib.sha256(body).hexdigest()
        self._folder.write(name, body)
        self._folder.write(key, encode([padding, places, name]))

    def _restored(self, key: str, weights: Weights) -> Restored | None:
        if (head := self._entry(key)) is None:
            return None
        padding, places, name = head
        if (record := self._entry(name)) is None:
            return None
        try:
            arrays = self._weights.arrays(places)
        except (OSError, ValueError):
            return None
        return Restored(*restored(record, arrays, self._backend, self._options, weights), padding)

    def _parsed_again(self) -> ParsedFile:
        """From the cache's copy, or if that is damaged from the files, which must be unchanged."""
        header = self._header
        assert header is not None
        with contextlib.suppress(OSError, ValueError):
            model, *data = (array.data for array in self._copy.arrays(header.places))
            return ParsedFile.of(header.is_onnx, model, dict(zip(header.names, data)))
        known = self._digest, dict(self._external)
        parsed = parse_file(self._path, self._limits, self._note_read)
        if (self._digest, self._external) != known:
            self._digest, self._external = known
            raise ModelError(
                f"{self._name} has changed, and its copy in the cache is damaged; load it again"
            )
        return parsed

    def _reader_of(self, parsed: ParsedFile) -> Reader:
        return file_reader(self._name, parsed, self._limits, self._signature)

    def _note_read(self, part: Part | None, data: bytes) -> None:
        digest = hashlib.sha256(data).hexdigest()
        if part is None:
            self._digest = digest
        else:
            self._external[part] = digest

    def _is_unchanged(self, known: tuple[Part, str]) -> bool:
        part, digest = known
        return hashlib.sha256(read_external(self._path, *part)).hexdigest() == digest

    def _entry(self, key: str) -> Any:
        data = self._folder.read(key)
        return decode(data) if data else None

    def _header_key(self, given: Shapes) -> str:
        return _key("header", self._digest, self._settings, _listed(given))

    def _plan_key(self, kind: str, shapes: Shapes | None = None) -> str:
        """Without `shapes`, how every key of this kind begins."""
        model = _key(kind, self._digest, sorted(self._external.items()), self._settings)
        return model if shapes is None else f"{model}-{_key(_listed(shapes))}"


def _listed(shapes: Shapes) -> list[tuple[str, list[int]]]:
    return sorted(((name, list(shape)) for name, shape in shapes.items()), key=repr)


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()

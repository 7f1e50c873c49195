"""Files of arrays in the cache, which are mapped into memory and not read.

So a process holds only the pages that it uses, and shares them with other processes.
"""

import contextlib
import hashlib
import mmap
import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from twinfer.backends.weights import Digested, digest_of
from twinfer.cache_folder import CacheFolder
from twinfer.graph.types import Array

_ALIGNMENT = 128
_TAIL = 4096
"""Zeros after the last array, since a vector may overhang its table."""


class Place(NamedTuple):
    """Where an array's bytes lie."""

    pack: str
    """The SHA-256 of the whole file, which is also its name."""
    start: int
    size: int
    digest: str
    """The SHA-256 of the array."""


class Pack:
    """An open file. It stays readable if the cache drops it."""

    def __init__(self, folder: CacheFolder, name: str) -> None:
        self._name, self._path = name, folder.path_of(name)
        with self._path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with contextlib.suppress(OSError):
            os.utime(self._path)
        self._is_verified = False

    def array(self, place: Place) -> Array:
        """Raises `ValueError` if any of the file is damaged."""
        if not self._is_verified:
            self._verify()
        array = np.frombuffer(self._mapping, np.uint8, place.size, place.start).view(Digested)
        array.digest = place.digest
        return array

    def release(self) -> None:
        """Leave its pages to the system's own cache, until they are read again."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def _verify(self) -> None:
        digest, data, stride = hashlib.sha256(), memoryview(self._mapping), 2**23
        # The pages of a file that has shrunk cannot be read.
        if self._mapping.size() == len(data):
            for start in range(0, len(data), stride):
                digest.update(data[start : start + stride])
                self.release()
        if digest.hexdigest() != self._name:
            raise ValueError(f"{self._path} is damaged")
        self._is_verified = True


def write_pack(folder: CacheFolder, arrays: Mapping[str, Array]) -> dict[str, Place] | None:
    """Store arrays of bytes, which are given by their digests. None if the cache cannot."""
    pieces: list[memoryview] = []
    starts, end, whole = {}, 0, hashlib.sha256()
    for digest, array in arrays.items():
        starts[digest], gap = end, -array.size % _ALIGNMENT
        pieces += [array.data, memoryview(bytes(gap))]
        end += array.size + gap
    pieces.append(memoryview(bytes(_TAIL)))
    for piece in pieces:
        whole.update(piece)
    name = whole.hexdigest()
    if not folder.write_raw(name, pieces):
        return None
    return {x: Place(name, starts[x], array.size, x) for x, array in arrays.items()}


class Packs:
    """The packs of one model. An array that one of them holds is not stored again."""

    def __init__(self, folder: CacheFolder) -> None:
        self._folder = folder
        self._open: dict[str, Pack] = {}
        self._places: dict[str, Place] = {}

    def note(self, places: list[Place]) -> None:
        """Learn of arrays that an earlier process has stored."""
        self._places = {place.digest: place for place in places} | self._places

    def store(self, arrays: list[Array]) -> list[Place] | None:
        """The place of each array of bytes, or None if the cache cannot take them."""
        present = set(filter(self._folder.has, {place.pack for place in self._places.values()}))
        self._places = {x: place for x, place in self._places.items() if place.pack in present}
        digests = list(map(digest_of, arrays))
        if new := {x: array for x, array in zip(digests, arrays) if x not in self._places}:
            if (written := write_pack(self._folder, new)) is None:
                return None
            self._places |= written
        return [self._places[digest] for digest in digests]

    def open(self, name: str) -> Pack:
        """Raises `OSError` if the cache has dropped it, and `ValueError` if it is empty."""
        if name not in self._open:
            self._open[name] = Pack(self._folder, name)
        return self._open[name]

    def arrays(self, places: list[Place]) -> list[Array]:
        """Raises `OSError` or `ValueError` if a pack is missing or damaged."""
        arrays = []
        for place in places:
            try:
                arrays.append(self.open(place.pack).array(place))
            except ValueError:
                self._open.pop(place.pack, None)
                self._folder.remove(place.pack)
                raise
        self.note(places)
        return arrays

    def release(self) -> None:
        for pack in list(self._open.values()):
            pack.release()

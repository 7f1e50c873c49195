"""Compiled programs on disk."""

from pathlib import Path

from twinfer.cache_folder import CacheFolder, megabytes

_DEFAULT_MEGABYTES = 1024


class ProgramCache(CacheFolder):
    def __init__(self) -> None:
        limit = megabytes("TWINFER_CACHE_MB", _DEFAULT_MEGABYTES)
        super().__init__("twinfer-binaries", limit, "kernels")

    def keep_failed(self, key: str, source: str) -> Path | None:
        """Save a source that did not build, where someone can read it."""
        try:
            return self._store(f"failed-{key[:12]}.cl", [source.encode()])
        except OSError:
            return None

"""Where compiled programs are kept."""

import atexit
import functools
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import platformdirs


@functools.cache
def cache_folder() -> Path:
    """`TWINFER_CACHE_DIR`, or the user's cache. If that cannot be written, a temporary folder."""
    folder = Path(os.environ.get("TWINFER_CACHE_DIR") or platformdirs.user_cache_dir("twinfer"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warnings.warn(f"kernels will not be cached: {error}", RuntimeWarning, stacklevel=2)
        folder = Path(tempfile.mkdtemp(prefix="twinfer-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder

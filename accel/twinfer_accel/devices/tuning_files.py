"""Tuning files: the fastest schedule of each shape of work, on one device and driver."""

import contextlib
import glob
import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import platformdirs

from twinfer_accel.devices.discovery import DeviceEntry

Schedules: TypeAlias = Mapping[str, tuple[int, ...]]

FORMAT_VERSION = 1
_SHIPPED = Path(__file__).parent / "shipped"
"""Files named after the start of a device's name. They serve any driver."""
_SAME_CHIP = {"nvidia-h100": ("nvidia-h200",)}


def folder() -> Path | None:
    """`TWINFER_TUNING` names the folder of the user's files, or is `off` for no tuning at all."""
    setting = os.environ.get("TWINFER_TUNING")
    if setting == "off":
        return None
    return (
        Path(os.path.expanduser(setting))
        if setting
        else platformdirs.user_data_path("twinfer") / "tuning"
    )


def _identity(entry: DeviceEntry) -> dict[str, str]:
    return {"device": entry.name, "driver": entry.handle.driver_version}


def _slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+(?:\.[0-9]+)*", text.lower()))[:100]


def file_name(entry: DeviceEntry) -> str:
    return "_".join(map(_slug, _identity(entry).values())) + ".json"


def schedules_of(entry: DeviceEntry) -> Schedules:
    """The user's, over those that come with the package."""
    own, device = folder(), _slug(entry.name)
    schedules: dict[str, tuple[int, ...]] = {}
    if own is None:
        return {}
    for shipped in sorted(_SHIPPED.glob("*.json")):
        names = shipped.stem, *_SAME_CHIP.get(shipped.stem, ())
        if any(f"{device}-".startswith(f"{name}-") for name in names):
            schedules |= read(shipped, None)
    path = own / file_name(entry)
    others = sorted(glob.glob(f"{glob.escape(str(own))}/{device}_*.json"))
    if os.path.exists(path) or others:
        schedules |= read(path if os.path.exists(path) else Path(others[-1]), entry)
    return schedules


def read(path: Path, entry: DeviceEntry | None) -> dict[str, tuple[int, ...]]:
    """Nothing, with a warning, from a file that is damaged or was not made on `entry`."""
    try:
        return _parsed(json.loads(path.read_bytes()), entry)
    except (OSError, ValueError, RecursionError) as error:
        message = f"the tuning file {path} is ignored: {error}. `twinfer tune` makes a new one"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return {}


def to_extend(path: Path, entry: DeviceEntry) -> dict[str, tuple[int, ...]]:
    """What a new file at `path` must carry over. A file that cannot be read is moved aside."""
    try:
        return _parsed(json.loads(path.read_bytes()), entry)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError):
        with contextlib.suppress(OSError):
            path.replace(path.with_suffix(".ignored"))
        return {}


def _parsed(content: object, entry: DeviceEntry | None) -> dict[str, tuple[int, ...]]:
    if not isinstance(content, dict) or "format_version" not in content:
        raise ValueError("it has no format_version")
    if content["format_version"] != FORMAT_VERSION:
        raise ValueError(f"this release cannot read its format {content['format_version']!r}")
    for field, value in (_identity(entry) if entry else {}).items():
        if content.get(field) != value:
            raise ValueError(f"it is stale, made for the {field} {content.get(field)!r}")
    schedules = content.get("schedules")
    if not isinstance(schedules, dict) or not all(
        isinstance(text, str) and re.fullmatch(r"[0-9]{1,9}( [0-9]{1,9})*", text)
        for text in schedules.values()
    ):
        raise ValueError("its schedules are not lists of whole numbers")
    return {key: tuple(map(int, text.split())) for key, text in schedules.items()}


def as_text(entry: DeviceEntry, schedules: Schedules) -> str:
    spelled = {key: " ".join(map(str, schedules[key])) for key in sorted(schedules)}
    content = {"format_version": FORMAT_VERSION, **_identity(entry), "schedules": spelled}
    return json.dumps(content, indent=1) + "\n"

"""How an image becomes a tensor, as `--image` states it."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from twinfer.errors import ArgumentError

_WORDS = {
    "resize": ("stretch", "crop", "pad"),
    "filter": ("bilinear", "bicubic", "lanczos", "nearest"),
    "channels": ("rgb", "bgr"),
    "layout": ("nchw", "nhwc"),
}
_COUNTS = {"range": (2,), "mean": (1, 3, 4), "std": (1, 3, 4)}
_LARGEST_FRACTIONAL_STD = 4
"""Recipes for pixels from 0 to 1 divide by about 0.2 to 2, and those for bytes by 50 or more."""


@dataclass(frozen=True)
class ImageSettings:
    """Black to white spans `range`; `mean` is then subtracted, and `std` divides.

    What is empty is left to the model's input, or is not done.
    """

    resize: str = "stretch"
    filter: str = "bilinear"
    channels: str = "rgb"
    layout: str = ""
    range: tuple[float, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    @classmethod
    def parse(cls, specs: Sequence[str]) -> "ImageSettings":
        given: dict[str, Any] = {}
        for word in re.sub(r"\s*([,=])\s*", r"\1", " ".join(specs)).lower().split():
            key, _, text = word.partition("=")
            if key in given:
                raise ArgumentError(f"--image gives {key}= more than once")
            if key in _COUNTS:
                given[key] = _numbers(key, text)
            elif key not in _WORDS:
                keys = ", ".join(f"{key}=" for key in (*_WORDS, *_COUNTS))
                raise ArgumentError(f"--image takes {keys}, not {word!r}")
            elif text in _WORDS[key]:
                given[key] = text
            else:
                raise ArgumentError(f"--image takes {key}={'|'.join(_WORDS[key])}, not {word!r}")
        return cls(**given)

    def implied_range(self) -> tuple[float, ...]:
        """The range in whose units `mean` and `std` are written, if either is given."""
        if not (self.mean or self.std):
            return ()
        means, stds = np.abs(self.mean), np.abs(self.std)
        if (means <= 1).all() and (stds <= _LARGEST_FRACTIONAL_STD).all():
            return 0, 1
        if any(0 < abs(number) < 1 for number in (*self.mean, *self.std)):
            raise ArgumentError(
                "some numbers of --image mean= and std= suit pixels from 0 to 1, and others pixels "
                "from 0 to 255; say which they are, with range=0,1 or range=0,255"
            )
        return 0, 255

    def __str__(self) -> str:
        return " ".join(
            f"{key}={x if isinstance(x, str) else ','.join(f'{number:.7g}' for number in x)}"
            for key, x in asdict(self).items()
            if x
        )


def _numbers(key: str, text: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.strip("()[]").split(",")))
    except ValueError:
        numbers = ()
    if len(numbers) not in _COUNTS[key] or not all(map(math.isfinite, numbers)):
        wanted = "two numbers, as -1,1" if key == "range" else "a number, or one for each channel"
        raise ArgumentError(f"--image {key}= takes {wanted}, not {text!r}")
    if key == "std" and not all(numbers):
        raise ArgumentError("--image std= divides, so it cannot be 0")
    return numbers

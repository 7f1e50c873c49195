"""How an image becomes a tensor, as `--image` states it."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from twinfer.errors import ArgumentError

_WORDS = {
    "resize": ("stretch", "crop", "pad"),
    "filter": ("bilinear", "bicubic", "lanczos", "nearest"),
    "channels": ("rgb", "bgr"),
    "layout": ("nchw", "nhwc"),
}
_COUNTS = {"range": (2,), "mean": (1, 3, 4), "std": (1, 3, 4)}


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

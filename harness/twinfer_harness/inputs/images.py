"""Decodes an image, and makes an input of it. Pillow is imported only when there is one."""

import re
import warnings
from dataclasses import dataclass, replace
from typing import IO, TYPE_CHECKING

import numpy as np

from twinfer.errors import ArgumentError
from twinfer.graph.types import Array, DataLayout, Shape, TensorType
from twinfer.importers.shapes import DeclaredShape, Open
from twinfer_harness.inputs.settings import ImageSettings

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_DEEP_WHITE = 2**16 - 1
_STARTS = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff[\xc0-\xfe]",
    "BMP": rb"BM.{4}\0{4}",
    "GIF": rb"GIF8[79]a",
    "PPM": rb"P[1-6]\s+[#\d]",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WEBP": rb"RIFF.{4}WEBP",
}
"""How the files of each of Pillow's formats start, strictly enough to tell them from raw data."""
IMAGE_START = re.compile(b"|".join(_STARTS.values()), re.DOTALL)


@dataclass(frozen=True)
class Picture:
    image: "Image"
    """Upright, in one of `_MODES`, or in mode F for 16 bits of grey."""

    def __str__(self) -> str:
        mode = {"L": "grey", "F": "16-bit grey"}.get(self.image.mode, self.image.mode)
        return f"{self.image.width}×{self.image.height} {mode}"


def read_picture(stream: IO[bytes]) -> Picture:
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        # Pillow warns of odd metadata and of large photographs. It refuses a real bomb.
        with warnings.catch_warnings(action="ignore"):
            image = ImageOps.exif_transpose(Image.open(stream, formats=list(_STARTS)))
    except Image.DecompressionBombError as error:
        raise ValueError(f"the image is too large: {error}") from None
    except UnidentifiedImageError:
        raise ValueError("the image's header is damaged") from None
    except (OSError, SyntaxError) as error:
        raise ValueError(f"the image is damaged or cut short ({error})") from None
    if image.mode in ("I", "F"):
        raise ValueError("nothing says which of its wide values is white; save them as a .npy")
    if image.mode.startswith("I;16"):
        grey = np.array(image, np.float32)
        grey[grey == image.info.get("transparency", -1)] = _DEEP_WHITE
        return Picture(Image.fromarray(grey))
    plain = "L" if image.mode in ("1", "L") else "RGB"
    return Picture(image.convert("RGBA" if image.has_transparency_data else plain))


def shape_for(picture: Picture, declared: DeclaredShape, settings: ImageSettings) -> Shape:
    """The input's shape. An open extent is the picture's, unless the model suggests one above 1."""
    dimensions = _dimensions(declared)
    own = _layout(declared, settings).pack(1, 3, (picture.image.height, picture.image.width))
    if len(dimensions) == 2:
        own = picture.image.height, picture.image.width
    return tuple(
        _open_extent(theirs, ours) if isinstance(theirs, Open) else theirs
        for ours, theirs in zip(own[-len(dimensions) :], dimensions)
    )


def settled(settings: ImageSettings, declared: DeclaredShape, tensor: TensorType) -> ImageSettings:
    """`settings` with the layout and the range that this input takes."""
    span = settings.range or (settings.implied_range() or _usual_range(tensor))
    return replace(settings, layout=_layout(declared, settings).name.lower(), range=span)


def to_tensor(picture: Picture, tensor: TensorType, settings: ImageSettings) -> Array:
    """Resize and scale `picture` to fill `tensor`, with `settings` that `settled` gave."""
    layout = DataLayout[settings.layout.upper()]
    _, channels, (height, width) = layout.unpack(_with_four_axes(tensor.shape, layout))
    if not tensor.size:
        raise ArgumentError(f"an image cannot fill {tensor}")
    for key, numbers in ("mean", settings.mean), ("std", settings.std):
        if len(numbers) not in (0, 1, channels):
            raise ArgumentError(
                f"--image {key}= has {len(numbers)} numbers for {channels} channel(s)"
            )
    black, white = settings.range
    values = black + _pixels(picture.image, channels, (width, height), settings) * (white - black)
    values = (values - (settings.mean or 0)) / (settings.std or 1)
    if layout is DataLayout.NCHW:
        values = values.transpose(2, 0, 1)
    values = np.broadcast_to(values.reshape(tensor.shape[-3:]), tensor.shape)
    if tensor.dtype.kind == "f":
        return values.astype(tensor.dtype, order="C")
    return _as_integers(_quantized(values, tensor), tensor)


def _open_extent(dimension: Open, own: int) -> int:
    return dimension.default if dimension.default and dimension.default > 1 else own


def _usual_range(tensor: TensorType) -> tuple[float, float]:
    """The default values of black and white. Those of a quantised input span its stored type."""
    if tensor.dtype.kind not in "iu":
        return 0, 1
    ends = np.iinfo(tensor.dtype)
    if quantization := tensor.quantization:
        scale, zero = quantization.scales[0], quantization.zero_points[0]
        return scale * (ends.min - zero), scale * (ends.max - zero)
    return (ends.min, ends.max) if ends.bits == 8 else (0, 255)


def _dimensions(declared: DeclaredShape) -> tuple[int | Open, ...]:
    return (Open(),) * 4 if declared.dimensions is None else declared.dimensions


def _layout(declared: DeclaredShape, settings: ImageSettings) -> DataLayout:
    """The layout whose channel axis has 1, 3 or 4 entries, or else is open."""
    dimensions = _dimensions(declared)
    if len(dimensions) == 2 and 1 not in dimensions:
        return DataLayout.NHWC
    channels = {}
    if len(dimensions) in (3, 4):
        channels = {DataLayout.NCHW: dimensions[-3], DataLayout.NHWC: dimensions[-1]}
        if settings.layout:
            chosen = DataLayout[settings.layout.upper()]
            channels = {chosen: channels[chosen]}
    fitting = [x for x, n in channels.items() if n in _MODES]
    fitting = fitting or [x for x, n in channels.items() if isinstance(n, Open)]
    if len(fitting) > 1:
        raise ArgumentError(f"{declared} may be NCHW or NHWC; say which, as --image layout=nchw")
    if not fitting:
        how = f" in {settings.layout.upper()}" if settings.layout else ""
        raise ArgumentError(f"{declared} is not the shape of an image with 1, 3 or 4 channels{how}")
    return fitting[0]


def _with_four_axes(shape: Shape, layout: DataLayout) -> Shape:
    return layout.pack(1, 1, shape) if len(shape) == 2 else (1, *shape)[-4:]


def _pixels(image: "Image", channels: int, size: tuple[int, int], settings: ImageSettings) -> Array:
    """The resized image as rows, columns and channels, with values from 0 to 1."""
    from PIL import Image, ImageOps

    is_deep = image.mode == "F"
    if image.mode == "RGBA" and channels < 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image if is_deep else image.convert(_MODES[channels])
    method = Image.Resampling[settings.filter.upper()]
    if settings.resize == "crop":
        image = ImageOps.fit(image, size, method)
    elif settings.resize == "pad":
        scale = min(size[0] / image.width, size[1] / image.height)
        width, height = (max(round(n * scale), 1) for n in image.size)
        left, top = (width - size[0]) // 2, (height - size[1]) // 2
        box = left, top, left + size[0], top + size[1]
        image = image.resize((width, height), method).crop(box)
    else:
        image = image.resize(size, method)
    pixels = np.atleast_3d(np.asarray(image, np.float64) / (_DEEP_WHITE if is_deep else 255)).clip(
        0, 1
    )
    if is_deep:
        return np.dstack([pixels, pixels, pixels, np.ones_like(pixels)][:channels])
    if settings.channels == "bgr" and channels > 1:
        pixels[..., :3] = pixels[..., 2::-1]
    return pixels


def _quantized(values: Array, tensor: TensorType) -> Array:
    if not (quantization := tensor.quantization):
        return values
    along = [-1 if axis == quantization.axis else 1 for axis in range(tensor.rank)]
    steps = np.rint(values / np.reshape(quantization.scales, along))
    return np.asarray(steps + np.reshape(quantization.zero_points, along))


def _as_integers(values: Array, tensor: TensorType) -> Array:
    if tensor.dtype.kind == "b":
        return np.ascontiguousarray(values >= 0.5)
    ends = np.iinfo(tensor.dtype)
    whole: Array = np.rint(values).clip(ends.min, ends.max).astype(tensor.dtype, order="C")
    return whole

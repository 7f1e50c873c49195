"""Images as inputs."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from support.command_line import echo_model
from support.tflite_models import VALID, Input, Scaled, TfliteWriter, options, single_operator

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), "uint8")
GREY = RGB[..., 0]


@pytest.fixture
def read(echo, tmp_path, monkeypatch):
    """The tensor that an image becomes, for an input that is declared so or in that model."""
    monkeypatch.chdir(tmp_path)

    def run(image, declared, settings=None, name="in.PNG", **saving):
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(name, **saving)
        model = declared if isinstance(declared, str) else echo_model(x=declared)
        (tensor,) = echo(model, "--input", name, *["--image", settings] * bool(settings)).values()
        return tensor

    return run


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(expected, "float32"), 1e-6, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("declared", "settings", "expected"),
    [
        ([1, 6, 8, 3], None, RGB[None] / 255),
        ([1, 3, 6, 8], None, RGB.transpose(2, 0, 1)[None] / 255),
        (["N", 3, "H", "W"], None, RGB.transpose(2, 0, 1)[None] / 255),
        (["N", "H", "W", "C"], "layout=NHWC", RGB[None] / 255),
        ([2, 6, 8, 3], None, np.stack([RGB, RGB]) / 255),
        ([6, 8, 3], "range=-1,1 channels=bgr", RGB[..., ::-1] / 127.5 - 1),
        ([6, 8, 3], "mean=(0.5, 0.25, 0) std=2", (RGB / 255 - [0.5, 0.25, 0]) / 2),
        ([6, 8, 3], "mean=127.5 std=127.5", RGB / 127.5 - 1),
        ([6, 8, 3], "mean=104,117,123", RGB - [104, 117, 123]),
        ([6, 8, 3], "std=255", RGB / 255),
        ([6, 8, 3], "range=0,1 mean=2", RGB / 255 - 2),
        ([6, 6, 3], "resize=crop", RGB[:, 1:7] / 255),
        ([10, 8, 3], "resize=pad", np.pad(RGB, [(2, 2), (0, 0), (0, 0)]) / 255),
        ([6, 16, 3], "filter=nearest", RGB.repeat(2, 1) / 255),
        ([5, 7, 3], None, np.array(Image.fromarray(RGB).resize((7, 5), Image.BILINEAR)) / 255),
        (["H", "W"], None, np.array(Image.fromarray(RGB).convert("L")) / 255),
        ([6, 8, 4], None, np.dstack([RGB / 255, np.ones((6, 8))])),
    ],
)
def test_layout_size_and_scale(read, declared, settings, expected):
    assert_close(read(RGB, declared, settings), expected)


def test_every_kind_of_png(read):
    deep, thrice = GREY.astype("uint16") * 251 + 3, np.dstack([GREY] * 3)
    assert_close(read(GREY, [6, 8, 3]), thrice / 255)
    assert_close(read(GREY > 99, [1, 6, 8]), GREY[None] > 99)
    assert_close(read(np.dstack([RGB, GREY]), [6, 8, 4]), np.dstack([RGB, GREY]) / 255)
    assert_close(read(deep, [6, 8, 3]), np.dstack([deep] * 3) / 65535)


def test_what_is_transparent_shows_white(read):
    def assert_over_white(got, colours, alpha):
        opacity = alpha[..., None] / 255
        np.testing.assert_allclose(got, colours / 255 * opacity + 1 - opacity, atol=1 / 255)

    black = np.zeros_like(RGB)
    assert_over_white(read(np.dstack([black, GREY]), [6, 8, 1]), black[..., :1], GREY)
    assert_over_white(read(np.dstack([RGB, GREY]), [6, 8, 3]), RGB, GREY)
    assert_over_white(read(RGB[..., :2], [6, 8, 3]), np.dstack([GREY] * 3), RGB[..., 1])
    palette = Image.fromarray(GREY % 4)
    palette.putpalette(RGB[0, :4].tobytes())
    got = read(palette, [6, 8, 3], transparency=b"\0\x80")
    assert_over_white(got, RGB[0][GREY % 4], np.array([0, 128, 255, 255])[GREY % 4])
    assert_close(read((GREY % 2).astype("uint16"), [6, 8], transparency=1), GREY % 2)


@pytest.mark.parametrize("suffix", ["bmp", "webp", "tif", "ppm"])
def test_other_formats(read, suffix):
    assert_close(read(RGB, [6, 8, 3], name=f"in.{suffix}", lossless=True), RGB / 255)


def test_a_tiff_of_wide_values(read, twinfer_command):
    assert_close(read(GREY.astype(">u2") * 257, [6, 8], name="in.tif"), GREY / 255)
    Image.fromarray(GREY.astype("float32")).save("in.tif")
    status, _, err = twinfer_command("run", "echo.onnx", "--input", "in.tif")
    assert (status, "which of its wide values is white" in err) == (2, True)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_photograph_is_turned_upright(read, mode):
    sideways, exif = np.zeros((16, 32, 3), "uint8"), Image.Exif()
    sideways[:, :16, 0], exif[ExifTags.Base.Orientation] = 255, 6
    image = Image.fromarray(sideways).convert(mode)
    got = read(image, ["H", "W", 3], name="été 1.JPG", exif=exif, quality=100, subsampling=0)
    np.testing.assert_allclose(got, np.rot90(sideways, -1) / 255, atol=0.02)


@pytest.mark.parametrize(("dtype", "shift"), [("uint8", 0), ("int8", -128), ("int32", 0)])
def test_an_integer_input_takes_the_pixels(read, dtype, shift):
    got = read(RGB, np.zeros(RGB.shape, dtype))
    np.testing.assert_array_equal(got, (RGB.astype(int) + shift).astype(dtype), strict=True)


def test_a_quantised_input_takes_a_scaling_as_real_values(read, tmp_path):
    x = Scaled(Input(np.zeros((1, 6, 8, 3), "int8")), 2**-7, 10)
    content, _ = single_operator("DEQUANTIZE", x)
    (tmp_path / "q.tflite").write_bytes(content)
    assert_close(read(RGB, "q.tflite")[0], (RGB - 138.0) / 128)
    assert_close(read(RGB, "q.tflite", "range=-1.078125,0.9140625")[0], (RGB - 138.0) / 128)
    real = np.rint((RGB / 127.5 - 1) * 128).clip(-138, 117) / 128
    assert_close(read(RGB, "q.tflite", "range=-1,1")[0], real)


def test_the_placeholder_extents_of_a_tflite_model_are_not_used(read, tmp_path):
    """The pool does not even fit them."""
    writer = TfliteWriter()
    x, y = writer.input("x", (1, 1, 1, 3), shapeSignature=[-1, -1, -1, 3]), writer.tensor("y")
    window = {"strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 2}
    writer.operator("MAX_POOL_2D", [x], [y], options("Pool2D", padding=VALID, **window))
    (tmp_path / "open.tflite").write_bytes(writer.finish(y))
    assert_close(read(RGB, "open.tflite"), RGB.reshape(1, 3, 2, 4, 2, 3).max((2, 4)) / 255)


def test_what_was_done_is_stated_in_words_that_repeat_it(read, twinfer_command):
    first = read(RGB, [1, 3, 5, 5], "resize=crop std=0.3")
    words = "--backend", "reference", "--input", "in.PNG", "--image", "resize=crop std=0.3"
    said, settings = twinfer_command("run", "echo.onnx", *words).err.strip().split(" with ")
    assert said == "input 'x': in.PNG, 8×6 RGB, to float32[1, 3, 5, 5]"
    assert settings == "resize=crop filter=bilinear channels=rgb layout=nchw range=0,1 std=0.3"
    assert_close(read(RGB, "echo.onnx", settings), first)


def enlarged(png, extent):
    header = b"IHDR" + struct.pack(">II", extent, extent) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("declared", "settings", "damage", "words"),
    [
        ([1, 3, 8, 3], "", bytes, "layout=nchw"),
        ([1, 784], "", bytes, "not the shape of an image"),
        ([1, 3, 6, 8], "layout=nhwc", bytes, "channels in NHWC"),
        ([0, 8, 3], "", bytes, "cannot fill"),
        ([6, 8, 1], "mean=1,2,3", bytes, "3 numbers for 1 channel"),
        ([6, 8, 3], "mean=127.5 std=0.0078", bytes, "range=0,255"),
        ([6, 8, 3], "mean=0.5 mean=0.4", bytes, "mean= more than once"),
        ([6, 8, 3], "std=0", bytes, "cannot be 0"),
        ([6, 8, 3], "range=0..1", bytes, "two numbers"),
        ([6, 8, 3], "resize=fit", bytes, "stretch|crop|pad"),
        ([6, 8, 3], "crop", bytes, "resize="),
        ([6, 8, 3], "", lambda png: png[:100], "cut short"),
        ([6, 8, 3], "", lambda png: png[:10], "damaged"),
        ([6, 8, 3], "", lambda png: enlarged(png, 10**5), "too large"),
    ],
)
def test_refusals(twinfer_command, tmp_path, monkeypatch, declared, settings, damage, words):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(RGB).save(path := tmp_path / "in.png")
    path.write_bytes(damage(path.read_bytes()))
    arguments = echo_model(x=declared), "--input", path, "--image", settings
    status, _, err = twinfer_command("run", *arguments)
    assert (status, words in err) == (2, True), err


def test_settings_without_an_image_are_refused(twinfer_command, model_file):
    status, _, err = twinfer_command("run", model_file, "--image", "range=0,255")
    assert (status, "no --input is one" in err) == (2, True)

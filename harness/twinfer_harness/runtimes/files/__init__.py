"""Model files in their own operators, and the edits that cut parts out of them."""

from functools import partial
from pathlib import Path

from twinfer.errors import ModelError
from twinfer.importers.files import read_content, read_external
from twinfer.importers.limits import default_limits
from twinfer.importers.sources import ModelSource, is_tflite, is_zoo_name
from twinfer_harness.runtimes.files.base import ModelFile


def open_file(source: ModelSource, signature: str | None = None) -> ModelFile:
    """`source` is a path, "zoo:NAME" or an ONNX model."""
    if is_tflite(source):
        from twinfer_harness.runtimes.files.tflite_file import TfliteModel

        return TfliteModel.at(Path(str(source)), signature)
    import onnx  # It takes long to import.

    from twinfer.importers import zoo
    from twinfer.importers.from_onnx.external import parse_onnx
    from twinfer_harness.runtimes.files.onnx_file import OnnxModel

    if isinstance(source, onnx.ModelProto):
        return OnnxModel(source)
    if is_zoo_name(source):
        return OnnxModel(zoo.generate(str(source).removeprefix("zoo:")))
    path, limits = Path(str(source)), default_limits()
    try:
        content = read_content(path, limits)
        return OnnxModel(parse_onnx(content, partial(read_external, path), limits), path)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None

"""Every tensor of a model, as ONNX Runtime or LiteRT's reference kernels compute it."""

from twinfer_harness.runtimes.base import TFLITE
from twinfer_harness.runtimes.case import Case
from twinfer_harness.runtimes.files import open_file
from twinfer_harness.runtimes.registry import home_runtime


def dump_of(path, inputs, kernels="reference"):
    case = Case(open_file(path), inputs)
    runtime = home_runtime(case.file.suffix)
    names = case.inner_tensors
    if case.file.suffix == TFLITE:
        runtime = runtime.with_options({"kernels": kernels})
    else:  # With the results of constants alone.
        nodes = case.file.nodes
        read = {name for node in nodes for name in node.inputs}
        names = [name for node in nodes for name in node.outputs if name and name in read]
    with case.exposing(names).request(runtime) as request:
        return inputs | dict(zip(request.outputs, runtime.load(request).run(inputs)))

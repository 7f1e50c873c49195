"""LiteRT, with one of its kernel sets or an external delegate."""

import importlib.metadata
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

from twinfer.errors import ArgumentError, DeviceError
from twinfer.graph.types import Array
from twinfer_harness.results.coverage import Coverage
from twinfer_harness.runtimes.base import TFLITE, Request, Runtime, Session

_RESOLVERS = {
    "xnnpack": "AUTO",
    "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "reference": "BUILTIN_REF",
}
_OWN_OPTIONS = ("kernels", "delegate", "threads")


class LiteRt(Runtime):
    formats = (TFLITE,)
    module = "ai_edge_litert"

    def load(self, request: Request) -> Session:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        self._refuse_unknown_options()
        interpreter = Interpreter(
            str(request.path),
            experimental_delegates=self._delegates(),
            num_threads=self.count("threads"),
            experimental_op_resolver_type=OpResolverType[_RESOLVERS[self._kernels]],
        )
        sources = {}
        for entry, (name, x) in zip(interpreter.get_input_details(), request.inputs.items()):
            sources[name] = entry["index"]
            if tuple(entry["shape"]) != x.shape:
                interpreter.resize_tensor_input(entry["index"], x.shape)
        interpreter.allocate_tensors()
        results = [entry["index"] for entry in interpreter.get_output_details()]

        def run(inputs: Mapping[str, Array]) -> list[Array]:
            for name, index in sources.items():
                interpreter.set_tensor(index, inputs[name])
            interpreter.invoke()
            return [interpreter.get_tensor(index) for index in results]

        device = self.options.get("delegate") or f"{self._kernels} kernels"
        coverage = _coverage(interpreter) if "delegate" in self.options else Coverage()
        return Session(run, device, importlib.metadata.version("ai-edge-litert"), None, coverage)

    @property
    def any_rounding(self) -> bool:
        return self._kernels != "reference" or "delegate" in self.options

    def unoptimised(self) -> Self:
        return replace(self, options={"kernels": "reference"})

    def switches(self) -> Iterator[Mapping[str, str]]:
        yield {"kernels": "builtin"}
        yield {"kernels": "reference"}

    def script(self) -> str:
        delegates = ""
        if path := self.options.get("delegate"):
            delegates = f"litert.load_delegate({path!r}, {self.prefixed('delegate.')!r})"
        return (
            "def run(path, inputs):\n"
            "    from ai_edge_litert import interpreter as litert\n\n"
            "    interpreter = litert.Interpreter(\n"
            "        path,\n"
            f"        experimental_delegates=[{delegates}],\n"
            f"        num_threads={self.count('threads')},\n"
            "        experimental_op_resolver_type="
            f"litert.OpResolverType.{_RESOLVERS[self._kernels]},\n"
            "    )\n"
            "    interpreter.allocate_tensors()\n"
            "    for entry, x in zip(interpreter.get_input_details(), inputs.values()):\n"
            '        interpreter.set_tensor(entry["index"], x)\n'
            "    interpreter.invoke()\n"
            "    results = interpreter.get_output_details()\n"
            '    return [interpreter.get_tensor(entry["index"]) for entry in results]\n'
        )

    @property
    def _kernels(self) -> str:
        """XNNPACK is a delegate too, and its share would pass for that of an external one."""
        if "delegate" in self.options:
            return self.choice("kernels", ("builtin", "reference"), "builtin")
        return self.choice("kernels", _RESOLVERS, "xnnpack")

    def _delegates(self) -> list[object]:
        from ai_edge_litert.interpreter import load_delegate

        if "delegate" not in self.options:
            return []
        try:
            return [load_delegate(self.options["delegate"], self.prefixed("delegate."))]
        except (OSError, ValueError, AttributeError) as error:
            raise DeviceError(f"LiteRT cannot load the delegate: {error}") from None

    def _refuse_unknown_options(self) -> None:
        if self.device:
            raise ArgumentError("litert takes no --device; give --option delegate=LIBRARY")
        for key in self.options:
            if key not in _OWN_OPTIONS and not key.startswith("delegate."):
                known = ", ".join(_OWN_OPTIONS)
                raise ArgumentError(f"litert has no option {key!r}; it takes {known}, delegate.KEY")


def _coverage(interpreter: Any) -> Coverage:
    """The operators that a delegate has replaced stay in the list, before its own."""
    operators = interpreter._get_ops_details()
    parts = [each for each in operators if each["op_name"] == "DELEGATE"]
    own = [each for each in operators if each["op_name"] != "DELEGATE"]
    taken = 0
    for part in parts:
        wanted = set(part["outputs"])
        for operator in reversed(own):
            if not wanted.isdisjoint(operator["outputs"]):
                taken += 1
                wanted.update(set(operator["inputs"]).difference(part["inputs"]))
    return Coverage(min(taken, len(own)), len(own))

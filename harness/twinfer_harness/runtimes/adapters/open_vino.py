"""OpenVINO, on any of its devices."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from twinfer.errors import ArgumentError, DeviceError
from twinfer.graph.types import Array
from twinfer_harness.runtimes.base import Request, Runtime, Session

_PRECISION = "INFERENCE_PRECISION_HINT"
_ARITHMETICS = {"f16": "float16", "bf16": "bfloat16"}
_TELEMETRY = ("openvino_telemetry", "openvino.tools.ovc")
"""Importing OpenVINO starts its converter, which sends usage statistics. Neither is needed."""


class OpenVino(Runtime):
    module = "openvino"

    def load(self, request: Request) -> Session:
        library = _library()
        core = library.Core()
        self._configure(core)
        model = core.read_model(request.path)
        sources = _sources(model, list(request.inputs))
        compiled = core.compile_model(model, self._device)
        infer = compiled.create_infer_request().infer

        def run(inputs: Mapping[str, Array]) -> list[Array]:
            results = infer({at: inputs[name] for at, name in enumerate(sources)})
            return [results[at] for at in range(len(request.outputs))]

        arithmetic = None
        if _PRECISION in compiled.get_property("SUPPORTED_PROPERTIES"):
            arithmetic = _ARITHMETICS.get(compiled.get_property(_PRECISION).get_type_name())
        return Session(run, self._device, library.__version__.partition("-")[0], arithmetic)

    @property
    def any_rounding(self) -> bool:
        return True

    def switches(self) -> Iterator[Mapping[str, str]]:
        yield {_PRECISION: "f32"}
        yield {"EXECUTION_MODE_HINT": "ACCURACY"}
        yield {"SNIPPETS_MODE": "DISABLE"}
        yield {"LP_TRANSFORMS_MODE": "NO"}
        yield {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
        yield {"threads": "1"}

    def script(self) -> str:
        return (
            "def run(path, inputs):\n"
            f"    sys.modules.update(dict.fromkeys({_TELEMETRY!r}))  # No telemetry.\n"
            "    import openvino\n\n"
            '    print("OpenVINO", openvino.__version__)\n'
            f"    model = openvino.Core().compile_model(path, {self._device!r}, {self._config!r})\n"
            "    return list(model(list(inputs.values())).to_tuple())\n"
        )

    @property
    def _device(self) -> str:
        return (self.options.get("device") or self.device or "CPU").upper()

    @property
    def _config(self) -> dict[str, str]:
        config = {key: x for key, x in self.options.items() if key not in ("device", "threads")}
        if "threads" in self.options:
            config["INFERENCE_NUM_THREADS"] = str(self.count("threads"))
        return config

    def _configure(self, core: Any) -> None:
        """Before the model is read, so that a bad setting is not taken for a refusal of it."""
        try:
            core.get_property(self._device.partition(":")[0], "SUPPORTED_PROPERTIES")
        except RuntimeError:
            known = ", ".join(core.available_devices)
            raise DeviceError(f"OpenVINO has no device {self._device!r}; it has {known}") from None
        for key, value in self._config.items():
            try:
                core.set_property(self._device.partition(":")[0], {key: value})
            except RuntimeError as error:
                cause = str(error).strip().splitlines()[-1]
                raise ArgumentError(f"OpenVINO refuses --option {key}={value}: {cause}") from None


def _library() -> Any:
    for name in _TELEMETRY:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    import openvino

    return openvino


def _sources(model: Any, names: list[str]) -> list[str]:
    """The name of each input. OpenVINO drops those that nothing reads, and may rename others."""
    if len(model.inputs) == len(names):
        return names
    return [next(name for name in names if name in port.get_names()) for port in model.inputs]

"""ONNX Runtime, with any execution provider."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from twinfer.errors import ArgumentError, DeviceError
from twinfer_harness.results.coverage import Coverage
from twinfer_harness.runtimes.base import ONNX, Request, Runtime, Session
from twinfer_harness.system.capture import captured_output

_CPU = "CPUExecutionProvider"
_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_OWN_OPTIONS = ("provider", "optimization", "disable", "custom_ops", "threads")
_INFO, _ERRORS = 1, 3
_HAS_REWRITTEN = re.compile(r"GraphTransformer (\w+) modified: 1")
_RULES = (
    *("CastChainElimination", "CastElimination", "ClipQuantRewrite", "ConvAddFusion"),
    *("ConvBNFusion", "ConvMulFusion", "DivMulFusion", "EliminateDropout", "EliminateIdentity"),
    *("EliminateSlice", "ExpandElimination", "FuseReluClip", "GemmSumFusion"),
    *("GemmTransposeFusion", "LabelEncoderFusion", "MatMul_BatchNormalization_Fusion"),
    *("NoopElimination", "NotWhereFusion", "Pad_Fusion", "PreShapeNodeElimination"),
    *("ReluQuantRewrite", "UnsqueezeElimination"),
)
"""The log names only the transformer that applies these, but each can be turned off alone."""
_BOOLEANS = {"0": False, "false": False, "False": False, "1": True, "true": True, "True": True}


class OnnxRuntime(Runtime):
    formats = (ONNX,)
    module = "onnxruntime"

    def load(self, request: Request) -> Session:
        library, session = _library(), self._session(request, _ERRORS)
        provider = session.get_providers()[0]
        return Session(
            lambda inputs: session.run(None, dict(inputs)),
            provider,
            library.__version__,
            _arithmetic(session.get_provider_options().get(provider, {})),
            Coverage() if provider == _CPU else _coverage(session, provider),
        )

    @property
    def any_rounding(self) -> bool:
        return True

    def unoptimised(self) -> Self:
        options = {k: v for k, v in self.options.items() if k != "graph_optimization_level"}
        return replace(self, options=options | {"optimization": "none"})

    def switches(self) -> Iterator[Mapping[str, str]]:
        for level in "extended", "basic", "none":
            yield {"optimization": level}
        yield {"session.x64quantprecision": "1"}
        yield {"session.disable_prepacking": "1"}
        yield {"enable_mem_reuse": "0"}
        yield {"threads": "1"}

    def finer_switches(self, request: Request) -> list[Mapping[str, str]]:
        with captured_output() as log:
            with suppress(Exception):  # The log also names the rewrite that broke the model.
                self._session(request, _INFO)
            rewriters = dict.fromkeys(_HAS_REWRITTEN.findall(log()))
        names = [name for name in rewriters if "RuleBased" not in name]
        if len(names) < len(rewriters):
            names += _RULES
        return [{"disable": ",".join([*self._disabled, name])} for name in names]

    def script(self) -> str:
        library = _library()
        lines = [f"options.{key} = {_source(x)}" for key, x in self._attributes(library).items()]
        lines += [f"options.add_session_config_entry{entry!r}" for entry in self._entries.items()]
        if path := self.options.get("custom_ops"):
            lines.append(f"options.register_custom_ops_library({os.path.abspath(path)!r})")
        arguments = f"providers=[{(self._provider(library), self.prefixed('provider.'))!r}]"
        if self._disabled:
            arguments += f", disabled_optimizers={self._disabled!r}"
        return (
            "def run(path, inputs):\n"
            '    os.environ["ORT_DISABLE_TELEMETRY"] = "1"\n'
            "    import onnxruntime\n\n"
            '    print("ONNX Runtime", onnxruntime.__version__)\n'
            "    options = onnxruntime.SessionOptions()\n"
            + "".join(f"    {line}\n" for line in lines)
            + "    session = onnxruntime.InferenceSession(\n"
            f"        path, options, {arguments}\n"
            "    )\n"
            "    return session.run(None, inputs)\n"
        )

    def _session(self, request: Request, log_level: int) -> Any:
        library = _library()
        options = library.SessionOptions()
        for key, value in self._attributes(library).items():
            setattr(options, key, value)
        options.log_severity_level = log_level
        for entry in self._entries.items():
            options.add_session_config_entry(*entry)
        if path := self.options.get("custom_ops"):
            try:
                options.register_custom_ops_library(os.path.abspath(path))
            except Exception as error:
                raise ArgumentError(f"--option custom_ops: {error}") from None
        provider = self._provider(library)
        if provider != _CPU:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session = library.InferenceSession(
            str(request.path),
            options,
            providers=[(provider, self.prefixed("provider."))],
            disabled_optimizers=self._disabled,
            enable_fallback=0,
        )
        if session.get_providers()[0] != provider:
            raise DeviceError(f"ONNX Runtime could not start {provider}, and would use the CPU")
        return session

    def _provider(self, library: Any) -> str:
        wanted = self.options.get("provider") or self.device or _CPU
        available: list[str] = library.get_available_providers()
        for name in available:
            if name.lower() in (wanted.lower(), f"{wanted.lower()}executionprovider"):
                return name
        raise DeviceError(f"ONNX Runtime has no provider {wanted!r}; it has {', '.join(available)}")

    @property
    def _disabled(self) -> list[str]:
        return self.options.get("disable", "").replace(",", " ").split()

    @property
    def _entries(self) -> dict[str, str]:
        """The session's configuration keys all have a dot."""
        keys = (key for key in self.options if "." in key and not key.startswith("provider."))
        return {key: self.options[key] for key in keys}

    def _attributes(self, library: Any) -> dict[str, Any]:
        defaults = library.SessionOptions()
        attributes = {
            key: self._attribute(key, getattr(defaults, key, None))
            for key in self.options
            if "." not in key and key not in _OWN_OPTIONS
        }
        if "optimization" in self.options:
            level = _LEVELS[self.choice("optimization", _LEVELS, "all")]
            attributes["graph_optimization_level"] = getattr(library.GraphOptimizationLevel, level)
        if "threads" in self.options:
            attributes["intra_op_num_threads"] = self.count("threads")
        return attributes

    def _attribute(self, key: str, default: Any) -> Any:
        if isinstance(default, bool):
            return _BOOLEANS[self.choice(key, _BOOLEANS, "")]
        if members := getattr(default, "__members__", None):
            return members[self.choice(key, members, "")]
        if isinstance(default, int):
            return self.count(key)
        if isinstance(default, str) and not key.startswith("_"):
            return self.options[key]
        raise ArgumentError(
            f"onnxruntime has no option {key!r}; it takes {', '.join(_OWN_OPTIONS)}, provider.KEY, "
            "an attribute of SessionOptions, or a configuration key such as session.NAME"
        )


def _library() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It would send usage statistics.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _coverage(session: Any, provider: str) -> Coverage:
    parts = session.get_provider_graph_assignment_info()
    own = (part for part in parts if part.ep_name == provider)
    return Coverage(*(sum(len(part.get_nodes()) for part in some) for some in (own, parts)))


def _source(value: Any) -> str:
    return f"onnxruntime.{value}" if hasattr(value, "__members__") else repr(value)


def _arithmetic(provider_options: Mapping[str, str]) -> str | None:
    reported = {"trt_bf16_enable": "bfloat16", "trt_fp16_enable": "float16", "use_tf32": "tf32"}
    enabled = (key for key in reported if _BOOLEANS.get(provider_options.get(key, "")))
    return next(map(reported.get, enabled), None)

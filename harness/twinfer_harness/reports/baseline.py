"""Baselines: what a check measured, kept to compare a later one with."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, NoReturn, TypeAlias

from twinfer.errors import ArgumentError
from twinfer.graph.types import Shape
from twinfer_harness.results.judgement import HALF_STORAGE, HALF_WEIGHTS
from twinfer_harness.results.result import Result
from twinfer_harness.verdict import Verdict

FORMAT_VERSION = 1

_ERROR_GROWTH = 2.0
_ERROR_FLOOR = 0.02
"""An error has grown if its RMS ratio doubles and gains this much. The verdict's limit is 1.26."""

_Models: TypeAlias = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Setting:
    """How a model was checked."""

    shapes: Mapping[str, Shape]
    seed: int
    precision: str
    options: Mapping[str, str] = field(default_factory=dict)
    """Of another runtime."""

    def key(self, result: Result) -> str:
        shapes = " ".join(f"{name}={list(shape)}" for name, shape in self.shapes.items())
        backends = " and ".join([result.backend, *result.other_backends])
        backends += "".join(f" {key}={value}" for key, value in sorted(self.options.items()))
        if result.signature.left_out:
            shapes = f"signature {result.signature.key}, {shapes}"
        return f"{backends} on {result.device_class}, {self.precision}, {shapes}, seed {self.seed}"


class Baseline:
    """One entry for each model, list of backends, device class, precision, shapes and seed."""

    def __init__(self, path: Path, models: Collection[str], must_exist: bool) -> None:
        """`models` are those that will be recorded or compared."""
        names = Counter(PurePath(file).name for file in set(map(os.path.abspath, models)))
        if shared := [name for name, count in names.items() if count > 1]:
            raise ArgumentError(
                f"a baseline knows a model by its file name, and several are called {shared[0]}; "
                "give each a baseline of its own"
            )
        self._path = path
        self.recorded: _Models = {}
        self._models = _read(path, must_exist)

    def record(self, model: str, setting: Setting, result: Result) -> None:
        self.recorded.setdefault(PurePath(model).name, {})[setting.key(result)] = _entry(result)

    def as_text(self) -> str:
        """Other entries stay as they are in the file, which another check may have added to."""
        models = _read(self._path, must_exist=False)
        for name, entries in self.recorded.items():
            models[name] = models.get(name, {}) | entries
        models = {name: dict(sorted(models[name].items())) for name in sorted(models)}
        return json.dumps({"format_version": FORMAT_VERSION, "models": models}, indent=1) + "\n"

    def compared(self, model: str, setting: Setting, result: Result) -> Result:
        """`result` with its regressions. A missing entry does not hide a disagreement."""
        name, key = PurePath(model).name, setting.key(result)
        entries = self._models.get(name, {})
        if key not in entries:
            if result.verdict is Verdict.DISAGREE:
                return result
            held = "; ".join(entries) or f"only {', '.join(self._models) or 'nothing'}"
            raise ArgumentError(f"{self._path} has no entry for {name}, {key}; it has {held}")
        try:
            return replace(result, regressions=list(_worse(entries[key], _entry(result))))
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else "a value is no number"
            raise ArgumentError(
                f"the entry for {name} in {self._path} is damaged: {cause}; save it again"
            ) from None


def _read(path: Path, must_exist: bool) -> _Models:
    def refuse(word: str) -> NoReturn:
        raise ValueError(f"it holds {word}, against which nothing could be worse")

    if not (must_exist or os.path.isfile(path)):
        return {}
    try:
        content = json.loads(path.read_bytes(), parse_constant=refuse)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not a baseline: {error}") from None
    models = content.get("models") if isinstance(content, dict) else None
    if not isinstance(models, dict) or not all(isinstance(x, dict) for x in models.values()):
        raise ArgumentError(f"{path} is not a baseline: it lists no models")
    if (version := content.get("format_version")) != FORMAT_VERSION:
        why = "needs a newer twinfer" if isinstance(version, int) else "is not a whole number"
        raise ArgumentError(f"{path} has format version {version!r}, which {why}")
    return models


def _entry(result: Result) -> dict[str, Any]:
    plan = result.plan
    errors: dict[str, float] = {}
    for _, judgement in result.judgements:
        ratio = float(f"{min(judgement.rms_ratio, 1e9):.2g}")
        # Whether a step takes Winograd's way, with its own deviations, depends on the CPU.
        ways = (way for way in judgement.arithmetic if way not in (HALF_STORAGE, HALF_WEIGHTS))
        name = " by ".join([judgement.tensor, *ways])
        errors[name] = max(errors.get(name, 0), ratio)
    return {
        "kernels": plan.kernels,
        "steps_on_other_backends": result.coverage.total - result.coverage.on_backend,
        "arena_bytes": plan.arena_size,
        "lower_bound_bytes": plan.lower_bound,
        "steps": [f"{step.label} -> {', '.join(step.tensors)}" for step in plan.steps],
        "plan": [
            f"{', '.join(b.tensors)}: steps {b.first}-{b.last}, {b.size} B at {b.bin}:{b.offset}"
            for b in sorted(plan.blocks, key=lambda block: (block.first, block.tensors))
        ],
        "rms_error_over_deviation": errors,
    }


def _worse(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    if new["kernels"] > old["kernels"]:
        added = [step for step in new["steps"] if step not in old["steps"]]
        first = f"; the first new step is {added[0]}" if added else ""
        yield f"{new['kernels']} kernels, up from {old['kernels']}{first}"
    fallen, before = new["steps_on_other_backends"], old.get("steps_on_other_backends", 0)
    if fallen > before:
        yield f"{fallen} steps on other backends, up from {before}"
    if new["arena_bytes"] > old["arena_bytes"]:
        yield f"an arena of {new['arena_bytes']} bytes, up from {old['arena_bytes']}"
    for tensor, now in new["rms_error_over_deviation"].items():
        before = old["rms_error_over_deviation"].get(tensor, now)
        if now > max(_ERROR_GROWTH * before, before + _ERROR_FLOOR):
            yield f"an RMS error of {now:g} deviations in {tensor!r}, up from {before:g}"

"""The model as a new process would get it from the cache."""

from collections.abc import Callable, Iterator, Mapping

from twinfer.api.model import Model
from twinfer.errors import DeviceError, TwinferError
from twinfer.graph.types import Array
from twinfer_harness.diffs.loaded.judged import Fault, Judged, have_same_bits
from twinfer_harness.results.result import Result

_RUNS = 3
"""The last is a replay."""


def with_cached_run(
    judged: Judged, load: Callable[[], Model], inputs: Mapping[str, Array]
) -> Result:
    """If the cache has no entry yet, a first load makes the one that users will get."""
    model = load()
    if not model.is_from_cache:
        del model
        model = load()
    if not model.is_from_cache:
        return judged.result
    return judged.with_run("cached", _faults(model, inputs, judged.outputs))


def _faults(
    model: Model, inputs: Mapping[str, Array], expected: Mapping[str, Array]
) -> Iterator[Fault]:
    for _ in range(_RUNS):
        try:
            outputs = model.run(inputs)
        except DeviceError:
            raise
        except TwinferError as error:
            yield next(iter(expected)), f"the model from the cache fails: {error}"
            return
        if names := [x for x in expected if not have_same_bits(outputs[x], expected[x])]:
            message = "the model from the cache gives other bits than the traced run"
            yield from ((name, message) for name in names)
            return

"""The networks that one model becomes, when its graph depends on what its inputs hold."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from twinfer.api.arrays import as_inputs
from twinfer.api.compiled import AssumptionError, CompiledModel
from twinfer.api.lengths.counted import KEPT, CountedNetworks
from twinfer.api.lengths.padded import PaddedCall
from twinfer.errors import OperandError
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer.importers.arguments import Arguments
from twinfer.importers.shapes import Shapes


class Specialisations:
    """Runs the network that held last, and looks for another if its assumptions fail.

    `read` imports the model for a call, and `compile_` makes the result ready to run. The
    `counted` networks, which serve many calls each, come first.
    """

    def __init__(
        self,
        read: Callable[[Shapes, Arguments], Network],
        compile_: Callable[[Network], CompiledModel],
        counted: CountedNetworks | None = None,
    ) -> None:
        self._read, self._compile, self._counted = read, compile_, counted
        self.latest: CompiledModel | PaddedCall | None = None
        self._lock = threading.Lock()
        self.recent: list[CompiledModel] = []
        """The one that was used last comes first."""

    def run(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        if served := self._counted and self._counted.run(arrays):
            self.latest, outputs = served
            return outputs
        found: Sequence[bytes] = ()
        model = self.likeliest(arrays)
        while True:
            try:
                return model.run(arrays)
            except AssumptionError as error:
                if len(error.found) <= len(found):  # Two plans round it differently.
                    raise
                found = error.found
                model = self.likeliest(arrays, found)
            except OperandError:
                # It may stem from an assumption that failed earlier in the run.
                if not model.assumed_outputs:
                    raise
                failed, model = model, self._specialised(arrays, found)
                if model is failed:
                    raise

    def likeliest(self, arrays: Mapping[str, Array], found: Sequence[bytes] = ()) -> CompiledModel:
        """A model for these arrays whose first assumed outputs are `found`."""
        with self._lock:
            for model in self.recent:
                assumed = [*model.assumed_outputs.values()][: len(found)]
                if assumed == [*found] and model.suits(arrays):
                    return self._used(model)
        return self._specialised(arrays, found)

    def _specialised(self, arrays: Mapping[str, Array], found: Sequence[bytes]) -> CompiledModel:
        with self._lock:
            network = self._read(
                {x: a.shape for x, a in arrays.items()},
                Arguments(partial(as_inputs, arrays), found),
            )
            for model in self.recent:
                if model.optimized.signature == network.signature and model.suits(arrays):
                    return self._used(model)
            return self._used(self._compile(network))

    def _used(self, model: CompiledModel) -> CompiledModel:
        self.recent = [model, *(other for other in self.recent if other is not model)][:KEPT]
        self.latest = model
        return model

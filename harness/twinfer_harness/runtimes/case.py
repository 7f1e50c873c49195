"""A model file with its inputs, and the smaller or more open models that can be made of it."""

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from twinfer.errors import UnsupportedError
from twinfer.graph.network import Network
from twinfer.graph.types import Array, TensorType
from twinfer.importers.wiring import SourceNode
from twinfer.numpy_backend.operators import evaluate_network
from twinfer_harness.runtimes.base import TFLITE, Request, Runtime
from twinfer_harness.runtimes.files.base import ModelFile
from twinfer_harness.system.text import listed


class Case:
    """Every edit keeps the names of the nodes and tensors that remain."""

    def __init__(
        self,
        file: ModelFile,
        inputs: Mapping[str, Array],
        types: Mapping[str, TensorType] | None = None,
    ) -> None:
        """`types` saves an import, where those of a larger case hold."""
        if file.suffix == TFLITE and (variables := set(inputs).difference(file.inputs)):
            raise UnsupportedError(
                f"another runtime cannot be given the variables {listed(variables)}"
            )
        self.file, self._types = file, types
        self.inputs = {name: inputs[name] for name in [*file.inputs, *inputs]}

    @cached_property
    def network(self) -> Network | None:
        """With each tensor as an output, or None if twinfer lacks one of the operators."""
        try:
            return self.file.read(self.inputs)
        except UnsupportedError as error:
            if not error.refused_results:
                raise
            return None

    @property
    def types(self) -> Mapping[str, TensorType]:
        if self._types is None:
            network = self.network
            self._types = (
                {x: network.types[y] for x, y in network.outputs.items()} if network else {}
            )
        return self._types

    @cached_property
    def values(self) -> dict[str, Array]:
        """What the reference gives for each tensor."""
        if self.network is None:
            return {}
        values = evaluate_network(self.network, dict(self.inputs))
        return {name: values[tensor] for name, tensor in self.network.outputs.items()}

    @cached_property
    def steps(self) -> list[SourceNode]:
        """The nodes whose results depend on the inputs' elements, and lead to an output."""
        nodes = self.file.needed(self.inputs, self.file.outputs)
        return [node for node in nodes if not self._varying.isdisjoint(node.outputs)]

    @cached_property
    def inner_tensors(self) -> list[str]:
        """What the steps hand to each other."""
        read = {name for node in self.steps for name in node.inputs}.difference(self.file.outputs)
        results = (name for node in self.steps for name in node.outputs)
        return [name for name in results if name in read and name in self._varying]

    @property
    def has_pieces(self) -> bool:
        """Whether the reference knows what to feed a part of it with."""
        network = self.network
        return not (network is None or network.signature.random_tensors or self.file.has_variables)

    def exposing(self, names: Sequence[str]) -> "Case":
        """The same model with more outputs."""
        outputs = list(dict.fromkeys([*self.file.outputs, *names]))
        file = self.file.cut(list(self.inputs), outputs, self.types, {}, fixes_shapes=False)
        return Case(file, self.inputs, self.types)

    def piece(self, steps: Collection[SourceNode], outputs: Sequence[str] = ()) -> "Case":
        """Only `steps`, fed with the reference's values.

        Unless `outputs` are given, they are the results that the rest of the model would read.
        """
        made = dict.fromkeys(name for node in steps for name in node.outputs if name)
        read = dict.fromkeys(name for node in steps for name in node.inputs)
        inputs = {x: self.values[x] for x in read if x in self._varying and x not in made}
        if not outputs:
            others = (node for node in self.steps if made.keys().isdisjoint(node.outputs))
            wanted = {*self.file.outputs, *(name for node in others for name in node.inputs)}
            outputs = [name for name in made if name in wanted and name in self._varying]
        constant = self._downstream - self._varying
        shapes = {name: self.values[name] for name in read if name in constant}
        file = self.file.cut(list(inputs), outputs, self.types, shapes, fixes_shapes=True)
        return Case(file, inputs, self.types)

    def fixed(self) -> "Case":
        """The same model, with no open dimension in its inputs and outputs."""
        file = self.file.cut(list(self.inputs), self.file.outputs, self.types, {}, True)
        return Case(file, self.inputs, self.types)

    @contextmanager
    def request(self, runtime: Runtime) -> Iterator[Request]:
        """The user's own file, wherever the runtime can take that."""
        file = self.file
        if runtime.needs_fixed_shapes or file.has_other_signatures:
            file = self.fixed().file
        outputs = {name: self.types.get(name) for name in file.outputs}
        if file.path:
            yield Request(file.path, self.inputs, outputs, file.has_variables)
            return
        with tempfile.TemporaryDirectory(prefix="twinfer-") as folder:
            path = Path(folder, f"model{file.suffix}")
            file.save(path)
            yield Request(path, self.inputs, outputs, file.has_variables)

    @cached_property
    def _downstream(self) -> set[str]:
        """The inputs, and all that the file computes from them."""
        names = set(self.inputs)
        for node in self.file.nodes:
            if not names.isdisjoint(node.inputs):
                names.update(filter(None, node.outputs))
        return names

    @cached_property
    def _varying(self) -> set[str]:
        """`_downstream`, less what follows from the shapes alone."""
        network = self.network
        if network is None:
            return self._downstream
        known = self._downstream & network.outputs.keys()
        return {name for name in known if network.outputs[name] not in network.constants}

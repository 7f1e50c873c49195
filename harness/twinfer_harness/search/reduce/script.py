"""Writes a case as a pytest file that needs nothing but twinfer."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from twinfer.graph.network import Node
from twinfer.graph.types import Array
from twinfer_harness.isolation import Job
from twinfer_harness.search.case import Case
from twinfer_harness.search.reduce.source import array_lines, call, lines, literal, prefixed
from twinfer_harness.search.symptom import Symptom
from twinfer_harness.system.files import write_arrays, write_text

INLINE_ELEMENTS = 2048
"""A larger array goes into a .npz file beside the test."""
ARRAYS_SUFFIX = ".arrays.npz"

_DOCSTRING = '"""Written by `twinfer reduce`. Fails for as long as the backend has the fault."""'


def write_test(path: Path, case: Case, job: Job, symptom: Symptom) -> list[Path]:
    """The files written. Of `job`, the test takes the backend and all its settings."""
    builder = _Builder(case)
    build = list(builder.lines())
    test = list(_test(job, symptom))
    paths = [path]
    if builder.stored:
        paths.append(path.with_suffix(ARRAYS_SUFFIX))
        write_arrays(paths[1], builder.stored)
        file = f'Path(__file__).with_suffix("{ARRAYS_SUFFIX}")'
        build.insert(0, f"    stored = dict(np.load({file}))")
    imports = _imports(case, symptom, bool(builder.stored))
    text = [_DOCSTRING, "", *imports, "", "", "def build():", *build, "", "", *test, ""]
    write_text(path, "\n".join(text))
    return paths


def _imports(case: Case, symptom: Symptom, has_file: bool) -> Iterator[str]:
    nodes = case.network.nodes
    has_fraction = any("Fraction(" in str(literal(node.op)) for node in nodes)
    if has_fraction:
        yield "from fractions import Fraction"
    if has_file:
        yield "from pathlib import Path"
    if has_fraction or has_file:
        yield ""
    yield from ("import numpy as np", "", "import twinfer")
    if nodes:
        yield "from twinfer import ops"
    yield f"from twinfer_harness.isolation import {'Checker, Job' if symptom.is_fatal else 'Job'}"
    yield "from twinfer_harness.verdict import Verdict"


def _test(job: Job, symptom: Symptom) -> Iterator[str]:
    precision = None if job.precision == "float32" else str(job.precision)
    settings = {"device": job.device, "seed": job.seed or None, "precision": precision}
    settings["arithmetic"] = job.arithmetic
    backend = job.backends if len(job.backends) > 1 else job.backends[0]
    made = call("Job", "network", "inputs=inputs", backend=backend, **settings)
    yield "def test_the_backend_agrees_with_the_reference():"
    yield "    network, inputs = build()"
    yield from lines(prefixed("job = ", made))
    if symptom.is_fatal:
        yield "    with Checker() as checker:"
        yield "        result = checker.run(job)"
    else:
        yield "    result = job.run()"
    yield "    assert result.verdict is not Verdict.DISAGREE, result.findings[0]"


class _Builder:
    """The body of `build`. Variables are numbered, and the model's names stay in strings."""

    def __init__(self, case: Case) -> None:
        self._case, self._network = case, case.network
        self._variables: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self.stored: dict[str, Array] = {}

    def lines(self) -> Iterator[str]:
        yield "    builder, inputs = twinfer.NetworkBuilder(), {}"
        for name in self._network.inputs:
            yield from self._input(name)
        for name in self._network.constants:
            yield from self._constant(name)
        for node in self._network.nodes:
            yield from self._node(node)
        for name, tensor in self._network.outputs.items():
            alias = None if name == tensor else name
            yield from lines(call("builder.output", self._variables[tensor], name=alias))
        yield "    return builder.build(), inputs"

    def _variable(self, tensor: str, stem: str) -> str:
        self._counts[stem] += 1
        return self._variables.setdefault(tensor, f"{stem}{self._counts[stem]}")

    def _assign(self, target: str, key: str, array: Array) -> list[str]:
        if array.size <= INLINE_ELEMENTS:
            return array_lines(target, array)
        self.stored[key] = array
        return [f'    {target} = stored["{key}"]']

    def _input(self, name: str) -> Iterator[str]:
        variable, tensor = self._variable(name, "x"), self._network.types[name]
        arguments = map(literal, (name, tensor.shape, tensor.dtype.name))
        made = call("builder.input", *arguments, quantization=tensor.quantization)
        yield from lines(prefixed(f"{variable} = ", made))
        yield from self._assign(f"inputs[{variable}]", variable, self._case.inputs[name])

    def _constant(self, name: str) -> Iterator[str]:
        variable, quantization = self._variable(name, "c"), self._network.types[name].quantization
        yield from self._assign("values", variable, self._network.constants[name])
        made = call("builder.constant", "values", name=name, quantization=quantization)
        yield from lines(prefixed(f"{variable} = ", made))

    def _node(self, node: Node) -> Iterator[str]:
        network = self._network
        used = [
            name
            for name in node.outputs
            if network.readers[name] or name in network.outputs.values()
        ]
        targets = [self._variable(name, "t") if name in used else "_" for name in node.outputs]
        arguments = literal(node.op), *(self._variables[name] for name in node.inputs)
        origin = next((name for name in node.origin[:1] if name != node.outputs[0]), None)
        if len(targets) == 1:
            made = call("builder.add", *arguments, name=node.output, node=origin)
        else:
            made = call("builder.add_many", *arguments, names=node.outputs, node=origin)
        yield from lines(prefixed(f"{', '.join(targets)} = ", made))
        inferred = node.op.result_types([network.types[name] for name in node.inputs])
        for name, result in zip(node.outputs, inferred):
            if name in used and (given := network.types[name].quantization) != result.quantization:
                variable = self._variables[name]
                yield from lines(call("builder.set_quantization", variable, literal(given)))

"""Tries one smaller case after another, and keeps each that still fails in the same way."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from twinfer.errors import GraphError, TwinferError, UnsupportedError
from twinfer.graph.network import Node
from twinfer_harness.inputs.generated import generate_inputs
from twinfer_harness.isolation import Job
from twinfer_harness.results.result import Result
from twinfer_harness.search.case import Case
from twinfer_harness.search.fuzz.campaign import require_usable
from twinfer_harness.search.reduce import axes
from twinfer_harness.search.symptom import Symptom, disagreements, nodes_named
from twinfer_harness.verdict import Verdict

Cuts = Callable[[int], Iterator[range]]
"""The parts of an axis of some extent to try keeping, the shortest first."""


class _OutOfTime(Exception):
    pass


class Reducer:
    """`case` is the smallest so far that fails, and `symptom` is how it fails.

    `run` checks a job, as `Checker.run` and `Job.run` do. Making a reducer checks the whole
    model; unless `verdict` is then `DISAGREE`, there is no symptom and nothing to reduce.
    """

    def __init__(self, job: Job, run: Callable[[Job], Result]) -> None:
        inputs = generate_inputs(job.network, job.seed) if job.inputs is None else job.inputs
        self._job, self._run = job, run
        self._seen: set[bytes] = set()
        self._deadline = 0.0
        self._on_attempt: Callable[[bool], None] = lambda has_shrunk: None
        self.case = Case(job.network, inputs)
        self.attempts = 0
        try:
            result = run(job)
        except UnsupportedError:
            raise
        except TwinferError as error:
            require_usable(job, run)
            self.verdict, self._targets = Verdict.DISAGREE, [Symptom.of_error(error)]
        else:
            self.verdict, self._targets = result.verdict, disagreements(result, job.network)[:1]

    @property
    def symptom(self) -> Symptom:
        return self._targets[-1]

    def reduce(
        self, seconds: float, on_attempt: Callable[[bool], None] = lambda has_shrunk: None
    ) -> bool:
        """Whether it ran out of things to try, and not out of time."""
        self._deadline, self._on_attempt = time.monotonic() + seconds, on_attempt
        try:
            self._isolate()
            for cuts in _coarse_cuts, _fine_cuts:
                before = None
                while self.case is not before:
                    before = self.case
                    self._drop_nodes()
                    while any(map(self._accept, self.case.trimmings())):
                        pass
                    self._shorten_axes(cuts)
            self._accept(self.case.without_quantization())
            self._accept(self.case.with_plain_values())
        except _OutOfTime:
            return False
        return True

    def _isolate(self) -> None:
        """Most faults need only the nodes that were blamed, or those and their neighbours."""
        network = self.case.network
        blamed = nodes_named(network, self.symptom.nodes)
        before = {network.producers.get(x) for node in blamed for x in node.inputs}
        after = {reader for node in blamed for x in node.outputs for reader in network.readers[x]}
        near = {*blamed, *filter(None, before), *after}
        if blamed and not self._keep_only(blamed):
            self._keep_only(list(near))

    def _drop_nodes(self) -> None:
        """Runs of nodes, from half of them down to one."""
        length = len(self.case.network.nodes)
        while length > 1:
            length = (length + 1) // 2
            for start in reversed(range(0, len(self.case.network.nodes), length)):
                nodes = self.case.network.nodes
                self._keep_only([*nodes[:start], *nodes[start + length :]])

    def _keep_only(self, nodes: list[Node]) -> bool:
        try:
            return self._accept(self.case.cut_to(nodes))
        except GraphError:
            return False

    def _shorten_axes(self, cuts: Cuts) -> None:
        for dimension in axes.dimensions(self.case.network):
            while any(map(self._accept, self._shortenings(dimension, cuts))):
                pass

    def _shortenings(self, dimension: list[axes.Axis], cuts: Cuts) -> Iterator[Case]:
        extent = axes.extent(self.case.network, dimension[0])
        for kept in cuts(extent):
            if 0 < len(kept) < extent:
                with suppress(GraphError):
                    case = axes.shortened(self.case, dimension, kept)
                    if case.elements < self.case.elements:
                        yield case

    def _accept(self, case: Case) -> bool:
        """Make `case` the current one, if it is new and fails in the same way."""
        if case.fingerprint in self._seen or case.fingerprint == self.case.fingerprint:
            return False
        if time.monotonic() > self._deadline:
            raise _OutOfTime
        self._seen.add(case.fingerprint)
        self.attempts += 1
        job = replace(self._job, network=case.network, inputs=case.inputs)
        try:
            symptoms = disagreements(self._run(job), case.network)
        except TwinferError as error:
            symptoms = [Symptom.of_error(error)]
        same = next(filter(self._targets[0].resembles, symptoms), None)
        if same:
            self.case = case
            self._targets.append(same)
        self._on_attempt(same is not None)
        return same is not None


def _coarse_cuts(extent: int) -> Iterator[range]:
    """Next to nothing, the same remainder after whole vectors or panels, and either half."""
    remainders = extent % 8, extent % 16, extent % 16 + 16, extent % 64 + 64
    yield from map(range, sorted({1, 2, *remainders, (extent + 1) // 2}))
    yield range(extent // 2, extent)


def _fine_cuts(extent: int) -> Iterator[range]:
    for less in extent // 4, 1:
        yield range(extent - less)
        yield range(less, extent)

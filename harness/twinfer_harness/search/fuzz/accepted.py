"""Cuts cases down to the operators that a partial backend accepts.

These functions open the job's backends, so call them where the job runs: `Checker.call`.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import twinfer
from twinfer.backends.base import Backend
from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer_harness.diffs.coverage import under_test
from twinfer_harness.isolation import Job
from twinfer_harness.search.case import Case
from twinfer_harness.search.fuzz.generator import fuzz_case, narrow_cases
from twinfer_harness.search.fuzz.lengths import draws_lengths, length_case


def fuzz_job(template: Job, seed: int) -> Job:
    """`template` with the network and inputs that `fuzz:SEED` stands for on its backends."""
    drawn = itertools.chain([drawn_case(seed)], narrow_cases(seed))
    return first_accepted(template, itertools.starmap(Case, drawn))


def drawn_case(seed: int) -> tuple[Network, dict[str, Array]]:
    """`fuzz:SEED` for a backend that accepts every operator."""
    return length_case(seed) if draws_lengths(seed) else fuzz_case(seed)


def first_accepted(template: Job, cases: Iterable[Case]) -> Job:
    """`template` with the first of `cases` that has work for the backend under test.

    The nodes that no listed backend accepts are cut out. Raises `UnsupportedError` if no case has.
    """
    with template.context():
        backends = template.open_backends()
        options = template.options_on(backends)
        for case in cases:
            if part := _accepted_part(case, backends, options):
                return replace(template, network=part.network, inputs=part.inputs)
    raise UnsupportedError(f"{under_test(backends).name} accepts none of the operators tried")


def _accepted_part(
    case: Case, backends: Sequence[Backend], options: twinfer.Options
) -> Case | None:
    """Cut until the backend accepts all. Each cut may change what the passes leave it."""
    catch_all, tested = twinfer.backend("reference"), under_test(backends)
    while True:
        optimized = twinfer.optimize(case.network, [*backends, catch_all], options=options)
        owners = {
            node: optimized.owners[node.outputs[0]]
            for node in optimized.network.nodes
            if not isinstance(node.op, ops.Transfer)
        }
        if tested not in owners.values():
            return None
        if catch_all not in owners.values():
            return case
        refused = {name for node in owners if owners[node] is catch_all for name in node.origin}
        kept = [node for node in case.network.nodes if refused.isdisjoint(node.origin)]
        if len(kept) in (0, len(case.network.nodes)):
            return None
        case = case.cut_to(kept)

"""Picks of boxes are exact, up to the first that rounding could change."""

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Function

BOXES = [[[0, 0, 2, 2], [0, 1, 2, 3], [0, 5, 1, 6], [4, 4, 5, 5]]]
"""The first two overlap by a third."""


def test_only_the_exact_picks_agree(chain):
    piece = chain([[[0.9, 0.8, 0.7, 0.7]]]).then(ops.Suppress(4, 0.3), BOXES)
    assert piece.verdict([[[0, 2, 3, -1]]]) == "agree"
    for wrong in [0, 1, 2, 3], [0, 3, 2, -1], [0, 2, -1, -1], [0, 2, 3, 0]:
        assert piece.verdict([[wrong]]) == "disagree"


def test_an_overlap_at_the_threshold_leaves_the_later_picks_open(chain):
    piece = chain([[[0.9, 0.7, 0.8, 0.6]]]).then(ops.Suppress(3, 1 / 3), BOXES)
    assert piece.verdict([[[0, 2, 1]]]) == piece.verdict([[[0, 2, 3]]]) == "inconclusive"
    assert piece.verdict([[[0, 1, 2]]]) == "disagree"


def test_scores_within_rounding_may_swap(chain):
    scores = [[[3, 0.5, 1, np.nextafter(np.float32(1), 2)]]]
    piece = chain(scores).then(Function.TANH).then(ops.Suppress(2, 0.3), BOXES)
    assert piece.verdict([[[0, 2]]]) == piece.verdict([[[0, 3]]]) == "inconclusive"
    assert piece.verdict([[[3, 2]]]) == "disagree"

"""The end of an SSD detector: it decodes the boxes, suppresses overlaps and lists the best."""

import math
import struct
from collections.abc import Mapping

import numpy as np
from flatbuffers import flexbuffers

from twinfer.errors import GraphError
from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.graph.ops.base import require
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.from_tflite.quantized.conversion import dequantize
from twinfer.importers.recipes.indexing import gather, gather_elements, suppress
from twinfer.importers.recipes.linear import reduce
from twinfer.importers.recipes.movement import concat, cut, pad, part_of, split, unsqueeze
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")
_COUNTS = ("max_detections", "max_classes_per_detection", "num_classes", "detections_per_class")
_REALS = (*_SCALES, "nms_score_threshold", "nms_iou_threshold", "use_regular_nms")
_DEFAULTS = {"detections_per_class": 100, "use_regular_nms": 0}


def detection_postprocess(node: TfliteNode, *operands: Value) -> list[Value]:
    """The boxes, their classes and scores, and their number. The rows past that are zero."""
    offsets, scores, anchors = (x if x.dtype.kind == "f" else dequantize(node, x) for x in operands)
    options = _options(node)
    most, per_box, classes, per_class = (int(options[key]) for key in _COUNTS)
    count = anchors.shape[anchors.axis(0)]
    for x in offsets, scores:
        fits = x.rank == 3 and x.shape[:2] == (1, count) and anchors.shape == (count, 4)
        require(fits and count, f"{list(x.shape)} does not fit the anchors {list(anchors.shape)}")
    require(scores.shape[2] - classes in (0, 1), f"the scores are not of {classes} classes")
    corners = _decoded(cut(offsets, {2: slice(4)}), anchors, [options[key] for key in _SCALES])
    scores = cut(part_of(scores, 0), {1: slice(-classes, None)})

    def kept(rows: Value, limit: int) -> Value:
        """For each row of scores, the boxes that stay, and then −1."""
        allowed = rows.constant(options["nms_score_threshold"]) <= rows
        scored, allowed = unsqueeze(rows, [0]), unsqueeze(allowed, [0])
        overlap = options["nms_iou_threshold"]
        return part_of(suppress(scored, allowed, [corners], min(limit, count), overlap), 0)

    if options["use_regular_nms"]:
        picks = kept(scores.swap_axes(0, 1), min(per_class, most))
        own = (picks < 0).where(
            scores.constant(-math.inf), gather_elements(scores.swap_axes(0, 1), picks, 1)
        )
        best = own.reshape((own.size,)).apply(ops.TopIndices(0, min(most, own.size)))
        boxes = gather(picks.reshape((picks.size,)), best, 0)
        kinds, width = unsqueeze(best / picks.shape[1], [1]), 1
    else:
        boxes = part_of(kept(reduce(scores, [1], Reduction.MAX).swap_axes(0, 1), most), 0)
        kinds, width = (
            gather(scores, boxes, 0).apply(ops.TopIndices(1, min(per_box, classes))),
            per_box,
        )
    is_found = unsqueeze(boxes.constant(0) <= boxes, [1, 2])

    def listed(x: Value, shape: tuple[int, ...]) -> Value:
        """[boxes, classes or 1, ...] as one row for each detection."""
        x = is_found.where(x.reshape((*x.shape[:2], math.prod(shape))), 0)
        x = pad(
            x.broadcast((*kinds.shape, x.shape[2])), ((0, 0), (0, width - kinds.shape[1]), (0, 0))
        )
        rows = x.reshape((x.shape[0] * width, x.shape[2]))
        return pad(rows, ((0, most * per_box - rows.shape[0]), (0, 0))).reshape(
            (1, most * per_box, *shape)
        )

    return [
        listed(unsqueeze(gather(part_of(corners, 0), boxes, 0), [1]), (4,)),
        listed(kinds.cast(np.float32), ()),
        listed(gather_elements(gather(scores, boxes, 0), kinds, 1), ()),
        reduce(is_found.cast(np.float32), [0], Reduction.SUM).reshape((1,)),
    ]


def _decoded(offsets: Value, anchors: Value, scales: list[float]) -> Value:
    """Corners, from the centres and sizes that the offsets give relative to their anchors."""
    shift, growth = split(offsets / offsets.constant(scales), 2, [2, 2])
    centre, size = split(anchors, 1, [2, 2])
    centre, half = shift * size + centre, growth.map(Function.EXP) * (size * 0.5)
    return concat([centre - half, centre + half], 2)


def _options(node: TfliteNode) -> Mapping[str, float]:
    options: dict[str, float] = dict(_DEFAULTS)
    for key in (*_COUNTS, *_REALS):
        try:
            entry = flexbuffers.GetRoot(bytes(node.custom_options)).AsMap[key]
            options[key] = float(entry.AsInt if entry.IsBool else entry.AsFloat)
        except (AssertionError, LookupError, OverflowError, TypeError, ValueError, struct.error):
            if key not in options:
                raise GraphError(f"its option {key} is missing or damaged") from None
    for key in _COUNTS:
        require(1 <= options[key] < 2**31, f"{key} is {options[key]}")
    return options


LOWERINGS: dict[str, Lowering] = {
    "custom operator TFLite_Detection_PostProcess": detection_postprocess
}

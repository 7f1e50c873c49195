"""Folds explicit padding into the convolution that reads it."""

from dataclasses import replace

from twinfer.compiler.passes.draft import Draft, Layer
from twinfer.graph.ops import Conv, Pad, PadMode


def fold_pad(draft: Draft, layer: Layer, *, depthwise: bool) -> bool:
    """Zeros, or zero points, around the spatial axes add to a convolution's own padding."""
    conv = layer.op
    if not isinstance(conv, Conv):
        return False
    weights = draft.types[layer.inputs[1]]
    if depthwise != (conv.groups > 1 and weights.shape[1] == 1):
        return False
    pad = draft.private_producer(layer.inputs[0])
    if not pad or not isinstance(pad.op, Pad) or pad.op.mode is not PadMode.CONSTANT:
        return False
    batch, channels, spatial = conv.layout.unpack(pad.op.pads)
    if any(batch) or any(channels) or pad.op.value != conv.zero_point:
        return False
    pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(conv.window.pads, spatial))
    layer.origin |= pad.origin
    padded = replace(conv, window=replace(conv.window, pads=pads))
    draft.replace(layer, padded, [*pad.inputs, *layer.inputs[1:]])
    return True

"""Operators on int8 and uint8 tensors, which give the bits of LiteRT's reference kernels.

Those kernels work out some ratios of scales in float32 and others in float64, and the choice
shows in the results. Scales are `np.float32` here, so a ratio is float32 unless it is widened.
"""

from twinfer.importers.from_tflite.quantized import (
    activations,
    arithmetic,
    conversion,
    linear,
    movement,
    reduction,
    resize,
)
from twinfer.importers.translation import Lowering

LOWERINGS: dict[str, Lowering] = {
    **activations.LOWERINGS,
    **arithmetic.LOWERINGS,
    **conversion.LOWERINGS,
    **linear.LOWERINGS,
    **movement.LOWERINGS,
    **reduction.LOWERINGS,
    **resize.LOWERINGS,
}

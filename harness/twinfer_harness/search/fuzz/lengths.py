"""Cases with lengths: one call of a small decoder, whose spare room is poisoned."""

import numpy as np

from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer_harness.inputs.lengths import padded_case

_PERIOD = 16
_HELD = (0, 0, 2, 3, 7, 8, 9, 31, 32, 33, 100, 127, 128, 1016, 1022, 1023, 1024, 1025)
"""Around the widths of vectors and tiles, and around a capacity."""
_COUNTS = (1, 1, 1, 1, 2, 3, 5, 6, 7, 8, 9, 15, 16, 17, 33, 127, 128, 129)


def draws_lengths(seed: int) -> bool:
    return seed % _PERIOD == _PERIOD - 1


def length_case(seed: int) -> tuple[Network, dict[str, Array]]:
    from twinfer_harness.inputs.language import decoders  # onnx takes long to import.

    rng = np.random.default_rng([seed, 3])

    def pick(*choices: int) -> int:
        return int(rng.choice(choices))

    four_bit, groups = bool(pick(0, 1)), pick(1, 2, 3)
    sizes = decoders.Sizes(
        vocabulary=pick(7, 32, 33, 50),
        heads=groups * pick(1, 2),
        groups=groups,
        channels=32 if four_bit else pick(4, 6, 16, 24),
        hidden=pick(32, 96) if four_bit else pick(5, 17, 32),
    )
    held, batch = pick(*_HELD), pick(1, 1, 2)
    count = max(pick(*_COUNTS), 1 if held else 2)
    inputs = decoders.tokens(held, count, batch, sizes) | decoders.cache(held, batch, sizes)
    if batch > 1 and held and count == 1:
        inputs["attention_mask"][1, pick(*range(1, held + 1)) :] = 0
    spelling = str(rng.choice(list(decoders.SPELLINGS)))
    return padded_case(decoders.decoder(spelling, four_bit, sizes), inputs)

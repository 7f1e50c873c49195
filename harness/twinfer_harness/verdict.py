"""What a diff concludes."""

import enum


class Verdict(enum.Enum):
    AGREE = "agree"
    DISAGREE = "disagree"
    INCONCLUSIVE = "inconclusive"
    """Nothing was found wrong, but something could not be judged."""

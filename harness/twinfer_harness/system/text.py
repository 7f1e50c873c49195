"""A model's names are only ever shown as text."""

from collections.abc import Collection, Sequence

NAMES_SHOWN = 10


def plain(text: str) -> str:
    """`text` with its control characters escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def first_few(words: Sequence[str], most: int, separator: str = ", ") -> str:
    shown = separator.join(words[:most])
    return f"{shown} and {len(words) - most} more" if len(words) > most else shown


def listed(names: Collection[str]) -> str:
    return first_few(list(map(repr, names)), NAMES_SHOWN) or "nothing"

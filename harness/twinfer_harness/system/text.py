"""A model's names are only ever shown as text."""

from collections.abc import Collection, Sequence

NAMES_SHOWN = 10
_AT_EACH_END = 3
_MOST_IN_FULL = 60
"""About a block of a transformer, among whose nodes a reader can still look for a suspect."""


def plain(text: str) -> str:
    """`text` with its control characters escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def first_few(words: Sequence[str], most: int, separator: str = ", ") -> str:
    shown = separator.join(words[:most])
    return f"{shown} and {len(words) - most} more" if len(words) > most else shown


def both_ends(words: Sequence[str]) -> str:
    """A long list as its first and last few words, and its length."""
    if len(words) <= _MOST_IN_FULL:
        return ", ".join(words)
    shown = [*words[:_AT_EACH_END], "...", *words[-_AT_EACH_END:]]
    return f"{', '.join(shown)} ({len(words):,} in all)"


def listed(names: Collection[str]) -> str:
    return first_few(list(map(repr, names)), NAMES_SHOWN) or "nothing"

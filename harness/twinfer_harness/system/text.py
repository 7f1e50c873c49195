"""A model's names are only ever shown as text."""

from collections.abc import Collection

NAMES_SHOWN = 10


def plain(text: str) -> str:
    """`text` with its control characters escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def listed(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, list(names)[:NAMES_SHOWN])) or "nothing"
    return shown + (f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else "")

"""A model's names are only ever shown as text."""


def plain(text: str) -> str:
    """`text` with its control characters escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)

"""A command of Typer's that drops no option in silence."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand


class StrictCommand(TyperCommand):
    """Refuses an option that takes one value and is given twice. Typer would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple:
                spellings = " or ".join([*option.opts, *option.secondary_opts])
                ctx.fail(f"{spellings} is given {count} times, and can be given only once")
        return super().parse_args(ctx, args)

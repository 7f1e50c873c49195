"""A base for objects whose identity matters."""

from typing import NoReturn, SupportsIndex


class Uncopyable:
    """Refuses `copy.copy`, `copy.deepcopy` and pickling, which all go through one hook."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied")

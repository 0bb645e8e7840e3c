"""Makes an iterator safe to hand to ``islice`` and ``chain``."""

from itertools import repeat
from typing import Iterator, TypeVar

Item = TypeVar("Item")


def continued(iterator: Iterator[Item]) -> Iterator[Item]:
    """Returns the rest of it. Some iterators start again at each ``iter``, as Lightning's for prediction does."""
    return map(next, repeat(iterator))

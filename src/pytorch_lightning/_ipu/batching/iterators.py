"""Makes an iterator safe to hand to ``islice`` and ``chain``."""

from itertools import repeat
from typing import Iterator, TypeVar

Item = TypeVar("Item")


def continued(iterator: Iterator[Item]) -> Iterator[Item]:
    """Returns an iterator over the remaining items that never calls ``iter`` on the given one.

    Some iterators start again at each ``iter``, as Lightning's iterator for prediction does.
    """
    return map(next, repeat(iterator))

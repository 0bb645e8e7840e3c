"""The loaders of a stage, as its loop reads them."""

from collections import deque
from itertools import islice
from typing import Any, Deque, List

from ...utilities.combined_loader import CombinedLoader
from ..base.patching import shadowed


class LoopLoader(CombinedLoader):
    """Can look ahead, and tells the loop's own reading from a hook's."""

    def __init__(self, iterables: Any, mode: Any) -> None:
        super().__init__(iterables, mode)
        self.is_fetching = False
        self._ahead: Deque[Any] = deque()
        self._has_ended = False

    def __iter__(self) -> "LoopLoader":
        self._ahead.clear()
        self._has_ended = False
        with shadowed(self, is_fetching=True):
            return super().__iter__()

    def __next__(self) -> Any:
        if self._ahead:
            return self._ahead.popleft()
        if self._has_ended:
            raise StopIteration
        return self._fetch()

    def _fetch(self) -> Any:
        self.is_fetching = True
        try:
            return super().__next__()
        finally:
            self.is_fetching = False

    def peek(self, count: int) -> List[Any]:
        """The next items: each is a batch, its index and its loader's."""
        while len(self._ahead) < count and not self._has_ended:
            try:
                self._ahead.append(self._fetch())
            except StopIteration:
                self._has_ended = True
        return list(islice(self._ahead, count))

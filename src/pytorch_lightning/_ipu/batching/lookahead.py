"""The loaders of a stage, as its loop reads them."""

from collections import deque
from contextlib import contextmanager
from itertools import islice
from typing import Any, Deque, Iterator, List

from ...utilities.combined_loader import CombinedLoader


class LoopLoader(CombinedLoader):
    """Can look ahead, and tells the loop's own reading from a hook's."""

    def __init__(self, iterables: Any, mode: Any) -> None:
        super().__init__(iterables, mode)
        self.is_fetching = False
        self._ahead: Deque[Any] = deque()
        self._has_ended = False

    @contextmanager
    def _fetching(self) -> Iterator[None]:
        self.is_fetching = True
        try:
            yield
        finally:
            self.is_fetching = False

    def __iter__(self) -> "LoopLoader":
        self._ahead.clear()
        self._has_ended = False
        with self._fetching():
            return super().__iter__()

    def __next__(self) -> Any:
        if not self.peek(1):
            raise StopIteration
        return self._ahead.popleft()

    def peek(self, count: int) -> List[Any]:
        """The next items: each is a batch, its index and its loader's."""
        while len(self._ahead) < count and not self._has_ended:
            try:
                with self._fetching():
                    self._ahead.append(super().__next__())
            except StopIteration:
                self._has_ended = True
        return list(islice(self._ahead, count))

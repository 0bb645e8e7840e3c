"""PopTorch's trace points. They are accepted and record nothing, as there without Graphcore's profiler."""

from contextlib import nullcontext
from typing import ContextManager, TypeVar

T = TypeVar("T")


class Channel:
    def __init__(self, name: str) -> None:
        self._name = name

    def instrument(self, obj: T, *methods: str) -> T:
        return obj

    def tracepoint(self, name: str) -> ContextManager[None]:
        return nullcontext()

"""Shields other threads, such as a loader's, while PopTorch makes torch's factories give IPU tensors."""

import threading
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, Callable, Iterator

import torch

from ..base.patching import wrapped

_REPLACED = [
    "arange", "empty", "full", "full_like", "linspace", "logspace", "normal", "ones", "rand", "randint", "randn",
    "randperm", "range", "tensor", "zeros", "zeros_like",
]  # fmt: skip


@contextmanager
def sparing_other_threads() -> Iterator[None]:
    """Keeps torch's factories on the host for other threads. Enter it before PopTorch begins to trace.

    PopTorch wraps the factories that it finds, so the ``device`` that it adds arrives here, and is taken away again.
    """
    compiling = threading.get_ident()

    def wrap(factory: Callable) -> Callable:
        @wraps(factory)
        def on_own_device(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != compiling and kwargs.get("device") == "ipu":
                del kwargs["device"]
            return factory(*args, **kwargs)

        return on_own_device

    with ExitStack() as stack:
        for name in _REPLACED:
            stack.enter_context(wrapped(torch, name, wrap))
        yield

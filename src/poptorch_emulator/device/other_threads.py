"""While PopTorch traces, it replaces torch's factories for the whole process, so that they make IPU tensors."""

import threading
from contextlib import contextmanager
from functools import wraps
from typing import Any, Callable, Iterator

import torch

from .function_rules import DEFAULT_TO_DEVICE


def _forcing_to_ipu(factory: Callable, tracing_thread: int) -> Callable:
    @wraps(factory)
    def forced(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != tracing_thread:  # the function rules see to that one
            kwargs.setdefault("device", "ipu")
        return factory(*args, **kwargs)

    return forced


@contextmanager
def factories_forced_to_ipu() -> Iterator[None]:
    """Plain torch has no such device, so the other thread's call fails."""
    stock = {name: getattr(torch, name) for name in DEFAULT_TO_DEVICE}
    try:
        vars(torch).update({name: _forcing_to_ipu(each, threading.get_ident()) for name, each in stock.items()})
        yield
    finally:
        vars(torch).update(stock)

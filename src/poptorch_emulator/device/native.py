"""What PopTorch does in C++ is never cut short by a signal: Python runs the handler once the call has returned."""

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, which is too slow for every call
import threading
from contextlib import ExitStack
from functools import wraps
from typing import Any, Callable, Dict, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable)
_SIGNALS = [getattr(_signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(_signal, name)]


def native(function: _Function) -> _Function:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        arrived: Dict[int, Any] = {}
        handlers = {number: _signal.getsignal(number) for number in _SIGNALS if callable(_signal.getsignal(number))}
        try:
            for number in handlers:
                _signal.signal(number, arrived.__setitem__)
            return function(*args, **kwargs)
        finally:
            for number in reversed(handlers):
                _signal.signal(number, handlers[number])
            if arrived:
                with ExitStack() as stack:
                    for number, frame in arrived.items():
                        stack.callback(handlers[number], number, frame)

    return cast(_Function, call)

"""Keeps signals out of work that must not stop halfway, and sees clean-up through to its end."""

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, which is too slow for every step
import os
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, Callable, Dict, Iterable, Iterator, Optional, Tuple, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable)
# The handlers of these signals end a run or save a checkpoint. torch's handler for SIGCHLD raises when a worker dies.
# Ctrl-C is first to be held, and last to be released.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGCHLD")
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]
_PATIENCE_SECONDS = 2.0
_CHILD_HAS_ENDED = getattr(_signal, "SIGCHLD", None)


class SignalHold:
    """A signal handler that puts off Python's own handlers from :meth:`begin` to :meth:`end`.

    Each hold is used once. Within another hold, or outside the main thread, it does nothing. A signal that is repeated
    after two seconds gets through, so that work which hangs can still be stopped.
    """

    def __init__(self) -> None:
        self.notice = ""  #: tells the user why Ctrl-C has to wait
        self._handlers: Dict[int, Callable] = {}  #: the original handler of each signal
        self._waiting: Dict[int, Tuple[float, Any]] = {}  #: when each held signal has arrived, and in which frame
        self._is_holding = False

    def begin(self) -> None:
        if _is_held() or threading.current_thread() is not threading.main_thread():  # no handler runs in any other
            return
        self._is_holding = True
        for number in _SIGNALS:
            handler = _signal.getsignal(number)
            if callable(handler) and handler is not self:
                self._handlers[number] = handler
                _signal.signal(number, self)

    def __call__(self, number: int, frame: Any) -> None:
        if self._is_holding and number not in self._waiting:
            self._waiting[number] = time.monotonic(), frame
            if number == _signal.SIGINT:
                self.announce()
        elif not self._is_holding or self._is_insistent(number):
            self._waiting.pop(number, None)
            self._handlers[number](number, frame)

    def _is_insistent(self, number: int) -> bool:
        """Tells whether a repeated signal has waited long enough to get through."""
        arrival, _ = self._waiting[number]
        return number != _CHILD_HAS_ENDED and time.monotonic() - arrival > _PATIENCE_SECONDS

    def announce(self) -> None:
        """Prints the notice, if there is one and Ctrl-C is waiting."""
        if self.notice and _signal.SIGINT in self._waiting:
            os.write(2, f"\n{self.notice}\n".encode())  # the handler may have interrupted a buffered write

    def end(self) -> None:
        """Puts the original handlers back, and calls them for the signals that have arrived meanwhile."""
        try:
            for number in reversed(self._handlers):
                if _signal.getsignal(number) is self:
                    _signal.signal(number, self._handlers[number])
        finally:
            self._is_holding = False
        if self._waiting:
            with ExitStack() as stack:  # one handler may raise, and the others must still run
                while self._waiting:
                    number, (_, frame) = self._waiting.popitem()
                    stack.callback(self._handlers[number], number, frame)


def _is_held() -> bool:
    handler = _signal.getsignal(_signal.SIGINT)
    return type(handler) is SignalHold and handler._is_holding


@contextmanager
def signals_held() -> Iterator[None]:
    """Puts off signal handlers until the block ends."""
    hold = SignalHold()
    try:
        hold.begin()
        yield
    finally:
        hold.end()


def uninterrupted(function: _Function) -> _Function:
    """Decorates a function so that signal handlers wait until it has ended."""

    @wraps(function)
    def held(*args: Any, **kwargs: Any) -> Any:
        if _is_held():
            return function(*args, **kwargs)
        hold = SignalHold()
        try:
            hold.begin()
            return function(*args, **kwargs)
        finally:
            hold.end()

    return cast(_Function, held)


@contextmanager
def announcing(notice: str) -> Iterator[None]:
    """Prints ``notice`` if Ctrl-C has to wait for this block, which is long work within a hold."""
    handler = _signal.getsignal(_signal.SIGINT)
    hold = handler if isinstance(handler, SignalHold) else SignalHold()
    hold.notice = notice
    try:
        hold.announce()
        yield
    finally:
        hold.notice = ""


@uninterrupted
def finish(steps: Iterable[Callable[[], Any]]) -> None:
    """Runs all ``steps`` even if some fail, and then raises the first failure.

    A step that fails is tried a second time, so each must be safe to repeat.
    """
    failure: Optional[BaseException] = None
    for step in steps:
        for _ in range(2):
            try:
                step()
                break
            except BaseException as error:
                failure = failure or error
    if failure is not None:
        raise failure

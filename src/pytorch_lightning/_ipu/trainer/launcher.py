"""Closes a run however it ends."""

from typing import Any, Callable, Protocol

from .internals import Launcher


class _RunOwner(Protocol):
    """What the launcher needs of ``IPUStrategy``."""

    def close_run(self) -> None: ...


class ClosingLauncher(Launcher):
    """The launcher of ``IPUStrategy``, which starts no process and only closes the run when that ends.

    So the IPUs are freed before any callback hears of an exception, which matters since a callback may fail too.
    """

    def __init__(self, strategy: _RunOwner) -> None:
        self._strategy = strategy

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(self, function: Callable, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            self._strategy.close_run()

    def kill(self, signum: Any) -> None:
        """Does nothing, since there is no other process to pass the signal on to."""

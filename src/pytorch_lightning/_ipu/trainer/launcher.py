"""Closes a run however it ends."""

from typing import TYPE_CHECKING, Any, Callable

from .internals import Launcher

if TYPE_CHECKING:
    from ...strategies.ipu import IPUStrategy


class ClosingLauncher(Launcher):
    """Starts no process. It frees the IPUs before any callback hears of an exception, since a callback may fail too."""

    def __init__(self, strategy: "IPUStrategy") -> None:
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
        """There is no other process to pass the signal on to."""

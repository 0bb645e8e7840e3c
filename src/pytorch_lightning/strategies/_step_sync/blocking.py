"""Tracks whether the program has asked, in one of DDP's ways, that its backward calls stay on this process."""

from contextlib import ExitStack, contextmanager
from enum import IntEnum
from typing import Any, Callable, ContextManager, Iterator, Optional

from torch.nn import Module

from .patching import replace


class Blocking(IntEnum):
    """How long a gradient stays on its own process, unless a backward call that is not blocked comes first."""

    NONE = 0
    #: `toggle_model(sync_grad=False)` is for accumulation, and so its gradients are averaged at the step.
    UNTIL_STEP = 1
    #: After `no_sync()`, even the optimizer's step uses this process's own gradients.
    THROUGH_STEP = 2


class SyncBlocker:
    """Replaces the `no_sync` switch of the `DistributedDataParallel` wrapper, which the module does not have here."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._block = Blocking.NONE

    @property
    def current(self) -> Blocking:
        """Returns how a backward call that is made now is blocked."""
        # Programs also set the wrapper's flag directly, on `trainer.model`.
        return self._block if vars(self._module).get("require_backward_grad_sync", True) else Blocking.THROUGH_STEP

    @contextmanager
    def blocked(self, block: Blocking = Blocking.THROUGH_STEP) -> Iterator[None]:
        """Blocks the backward calls within the `with` statement, at least as strongly as the enclosing one does."""
        outer, self._block = self._block, max(self._block, block)
        try:
            yield
        finally:
            self._block = outer

    def lend_no_sync(self, undo: ExitStack) -> None:
        """Makes `trainer.model.no_sync()` work. The method goes on the class, so that no copy or pickle takes it."""
        if not hasattr(self._module, "no_sync"):
            replace(type(self._module), "no_sync", _NoSync(self._module, self.blocked), undo)


class _NoSync:
    """A method that only one instance of its class has."""

    def __init__(self, module: Module, method: Callable[[], ContextManager]) -> None:
        self._module, self._method = module, method

    def __get__(self, instance: Optional[Module], owner: Any = None) -> Any:
        if instance is None:
            return self
        if instance is not self._module:
            raise AttributeError("no_sync")
        return self._method

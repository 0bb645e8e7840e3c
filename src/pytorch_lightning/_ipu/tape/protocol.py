"""What the recorder offers to the code that it hands torch calls to, such as the rules."""

from typing import Any, Callable, ContextManager, Optional, Protocol

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.calls import Arguments, Keywords
from .autograd import Autograd
from .tail import Tails
from .tracker import Tracker


class RecorderProtocol(Protocol):
    """A ``Recorder``, as seen from the modules that ``recorder.py`` imports. That class documents each member."""

    tracker: Tracker
    autograd: Autograd
    tails: Tails
    precision: str
    trains: bool
    is_native: bool
    may_fuse_norms: bool
    note_state: Optional[Callable[[Tensor], None]]
    functions: TorchFunctionMode

    def paused(self) -> ContextManager: ...

    def uses_device(self, items: Any, counts_leaves: bool = True) -> bool: ...

    def call(self, func: Callable, *args: Any, **kwargs: Any) -> Any: ...

    def record(
        self,
        func: Callable,
        name: str,
        args: Arguments,
        kwargs: Keywords,
        is_hidden: bool = False,
        suits_host: bool = False,
    ) -> Any: ...

    def read(self, tensor: Tensor) -> Tensor: ...

    def on_weight(self, func: Callable, args: Arguments, kwargs: Keywords) -> Any: ...

    def step_into(self, func: Callable, args: Arguments, kwargs: Keywords) -> Any: ...

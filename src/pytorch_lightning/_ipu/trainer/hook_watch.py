"""Sees to it that the user's hooks find real values, also where C++ reads a tensor without telling Python."""

from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Dict, Iterator, List

import torch

from ..base.calls import SHARE_MEMORY_UNSEEN, function_name, tensors_in
from ..base.patching import shadowed, wrapped
from ..base.private import ScriptModuleBase
from ..base.watches import FunctionWatch, OperatorWatch, Watching
from ..device.weights import Weights
from ..tape.recorder import active
from ..tape.stand_ins import StandIn
from ..tape.step import resolved
from . import hook_scan
from .casting import BatchCaster
from .costs import CostReport
from .stages import Stages

if TYPE_CHECKING:
    from ... import Trainer

_SHARE_UNSEEN = {*SHARE_MEMORY_UNSEEN, "data", "data="}
_WATCHED_WEIGHTS: List[Weights] = []


class _HookKind(Enum):
    """Says whose an action of the profiler is and how often it runs, which decides how it is watched."""

    OTHER = "Lightning's own, or a part of a step"
    PER_BATCH = "the user's, for each batch"
    RARE = "the user's, and not for each batch"


class HookWatch:
    """Prepares for each of the user's hooks, so that the hook finds the current weights and real values.

    A run has one. Lightning tells its profiler of each hook that it calls, so this class listens there. Before a rare
    hook the module simply gets the current weights. That would take too long for each batch, so the torch calls of a
    hook that runs for each batch are watched instead.
    """

    def __init__(self, trainer: "Trainer", stages: Stages, caster: BatchCaster, costs: CostReport) -> None:
        self._trainer = trainer
        self._stages = stages
        self._weights = stages.weights
        self._costs = costs
        self._watching_calls = Watching(_HookFunctions(stages.weights, caster), _HookOperators(stages.weights))
        self._kinds: Dict[str, _HookKind] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Listens to the profiler, and to the saving of scripted modules, for the length of the block."""
        profiler = self._trainer.profiler  # type: ignore[attr-defined]
        with ExitStack() as stack:
            _WATCHED_WEIGHTS.append(self._weights)
            stack.callback(_WATCHED_WEIGHTS.remove, self._weights)
            stack.enter_context(shadowed(profiler, profile=partial(self._profile, profiler.profile)))
            for name in ("save", "save_to_buffer"):
                stack.enter_context(wrapped(ScriptModuleBase, name, _with_current_weights))
            yield

    def forget_hooks(self) -> None:
        """Forgets which hooks are the user's, since those may have been replaced."""
        self._kinds.clear()

    def _profile(self, stock: Callable, action: str) -> ContextManager:
        """Returns the context that Lightning enters around an action. It takes the place of ``Profiler.profile``."""
        if action not in self._kinds:
            self._kinds[action] = self._kind_of(action)
        kind = self._kinds[action]
        if kind is _HookKind.OTHER or active() is not None:
            return stock(action)
        self._stages.recall_loans()
        if kind is _HookKind.PER_BATCH:
            return self._watch_calls(stock(action), action)
        self._weights.expose()
        return stock(action)

    def _kind_of(self, action: str) -> _HookKind:
        hook = action.rpartition(".")[2]
        if hook in hook_scan.PARTS_OF_A_STEP or not hook_scan.is_users_action(self._trainer, action):
            return _HookKind.OTHER
        return _HookKind.PER_BATCH if "batch" in hook or hook == "lr_scheduler_step" else _HookKind.RARE

    def _watch_calls(self, profiled: ContextManager, action: str) -> ExitStack:
        """Enters the profiler's context and the watches, and returns the stack that leaves them."""
        stack = ExitStack()
        stack.callback(self._costs.note_copies, action.partition("]")[2])
        stack.enter_context(profiled)
        stack.enter_context(self._watching_calls)
        return stack


def _make_real(weights: Weights, arguments: Any) -> None:
    """Gives each stand-in among the arguments its values, and tells ``weights`` of each tensor that may be a weight."""
    for tensor in tensors_in(arguments):
        if type(tensor) is StandIn:
            resolved(tensor)
        elif type(tensor) is not torch.Tensor:
            weights.note_use(tensor)


class _HookFunctions(FunctionWatch):
    """Sees the calls that share a tensor's memory without any operator, such as ``kept.data = weight``."""

    def __init__(self, weights: Weights, caster: BatchCaster) -> None:
        super().__init__()
        self._weights, self._caster = weights, caster

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(func)
        if name in _SHARE_UNSEEN:
            self._caster.forget_copies()
        if name in ("as_tensor", "asarray", "data=", "new_tensor", "tensor"):
            _make_real(self._weights, (args, kwargs))
        return func(*args, **(kwargs or {}))


class _HookOperators(OperatorWatch):
    """Sees the operators that TorchScript and torch's own C++ run on a weight or a stand-in."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self._weights = weights

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _make_real(self._weights, (args, kwargs))
        return op(*args, **(kwargs or {}))


def _with_current_weights(stock: Callable) -> Callable:
    """Returns a method for saving a scripted module that first fetches the weights from the device.

    A scripted module shares the weights' tensors, and writes them to a file without any operator.
    """

    @wraps(stock)
    def save(script: Any, *args: Any, **kwargs: Any) -> Any:
        for weights in _WATCHED_WEIGHTS:
            weights.expose()
        return stock(script, *args, **kwargs)

    return save

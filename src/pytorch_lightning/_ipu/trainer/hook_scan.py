"""Finds out which hooks the user has written, and whether one that runs between two steps looks at gradients."""

import inspect
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Iterator, List, Optional, Sequence, Set

from ... import callbacks, core
from ...profilers import PassThroughProfiler

if TYPE_CHECKING:
    from ... import Trainer

_AROUND_UPDATE = (
    "on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward", "on_after_backward",
    "on_before_optimizer_step", "configure_gradient_clipping", "clip_gradients", "optimizer_step",
)  # fmt: skip
_OF_STRATEGY = (
    "backward", "batch_to_device", "on_train_batch_start", "optimizer_step", "post_backward", "post_training_step",
    "pre_backward", "training_step",
)  # fmt: skip
_OF_PRECISION = (
    "backward", "clip_gradients", "convert_input", "forward_context", "optimizer_step", "post_backward",
    "pre_backward", "train_step_context",
)  # fmt: skip
#: The precision plugin's context for each step of evaluation.
STEP_CONTEXTS = {
    "validation_step": "val_step_context", "test_step": "test_step_context", "predict_step": "predict_step_context",
}  # fmt: skip
_LIGHTNING = __name__.partition("_ipu.")[0], "lightning_fabric.", "lightning.fabric."
PARTS_OF_A_STEP = {*_AROUND_UPDATE, "training_step", "validation_step", "test_step", "predict_step"}
BATCH_HOOKS = ("on_train_batch_end", "on_train_batch_start")
BETWEEN_STEPS = (*BATCH_HOOKS, "on_train_epoch_end", "on_train_end")
_DEPTH = 4
_LEAVE_GRADIENTS_ALONE = {"_apply", "cpu", "to", "zero_grad"}


def _own_hooks(trainer: "Trainer", hooks: Sequence[str]) -> Iterator[Any]:
    """Yields the owner, the name and the method for each of these hooks that the module or a callback overrides."""
    owners: List[Any] = [(trainer.lightning_module, core.LightningModule)]
    owners += [(callback, callbacks.Callback) for callback in trainer.callbacks]  # type: ignore[attr-defined]
    for owner, base in owners:
        for hook in hooks:
            method = getattr(owner, hook, None)
            if method is not None and getattr(method, "__func__", None) is not getattr(base, hook, method):
                yield owner, hook, method


def is_users_action(trainer: "Trainer", action: str) -> bool:
    """Tells whether the profiler's name for an action is that of a hook whose code is not Lightning's own."""
    kind, _, rest = action.partition("]")  # as in "[Callback]EarlyStopping.on_train_end"
    key, _, hook = rest.rpartition(".")
    owners: List[Any] = []
    if kind == "[Callback":
        owners = [each for each in trainer.callbacks if each.state_key == key]  # type: ignore[attr-defined]
    elif kind == "[LightningModule":
        owners = [trainer.lightning_module]
    elif kind == "[LightningDataModule":
        owners = [trainer.datamodule]  # type: ignore[attr-defined]
    return any(not _is_lightnings(getattr(owner, hook)) for owner in owners if hasattr(owner, hook))


def _is_lightnings(method: Any) -> bool:
    return (getattr(method, "__module__", None) or "").startswith(_LIGHTNING)


def held(trainer: "Trainer", kind: Any) -> List[Any]:
    """Returns the instances of ``kind`` that the module and the callbacks have as plain attributes."""
    owners = [trainer.lightning_module, *trainer.callbacks]  # type: ignore[attr-defined]
    return [each for owner in owners for each in vars(owner).values() if isinstance(each, kind)]


def watches_update(trainer: "Trainer") -> bool:
    """Tells whether a hook, a subclass of the strategy or the plugin, or a profiler has a part in an update."""
    strategy, plugin = trainer.strategy, trainer.precision_plugin
    own = [getattr(strategy, name) for name in _OF_STRATEGY] + [getattr(plugin, name) for name in _OF_PRECISION]
    is_stock = all(map(_is_lightnings, own))
    return any(_own_hooks(trainer, _AROUND_UPDATE)) or not is_stock or _has_profiler(trainer)


def _has_profiler(trainer: "Trainer") -> bool:
    return type(trainer.profiler) is not PassThroughProfiler  # type: ignore[attr-defined]


def watches_evaluation(trainer: "Trainer", step_name: str) -> bool:
    """Tells whether anybody needs Lightning's loop to run for each batch of an evaluation."""
    stage, strategy = step_name[: -len("_step")], trainer.strategy
    of_plugin = "convert_input", "forward_context", STEP_CONTEXTS[step_name]
    own = [getattr(strategy, step_name), strategy.batch_to_device]
    is_stock = all(map(_is_lightnings, [*own, *(getattr(trainer.precision_plugin, name) for name in of_plugin)]))
    batch_hooks = f"on_{stage}_batch_start", f"on_{stage}_batch_end"
    return _has_profiler(trainer) or not is_stock or watches_batches(trainer, batch_hooks)


def is_content_with_calls(method: Any) -> bool:
    """Tells whether a batch hook needs to run only for the last batch of each device call.

    That holds for the hooks of Lightning's own progress bars, checkpoints and timer.
    """
    content = (callbacks.ModelCheckpoint, callbacks.RichProgressBar, callbacks.TQDMProgressBar, callbacks.Timer)
    function = getattr(method, "__func__", None)
    return function is not None and any(function is getattr(each, function.__name__, None) for each in content)


def watches_batches(trainer: "Trainer", hooks: Sequence[str]) -> bool:
    """Tells whether the module or a callback needs one of these hooks to run for each batch."""
    return not all(is_content_with_calls(method) for *_, method in _own_hooks(trainer, hooks))


def reader_of_gradients(trainer: "Trainer", hooks: Sequence[str]) -> Optional[str]:
    """Returns the name of the first of these hooks whose code may read ``.grad``, or ``None``.

    PopART drops the gradients before such a hook runs, so the need has to be known beforehand, from the names in the
    code.
    """
    for owner, hook, method in _own_hooks(trainer, hooks):
        if mentions({"grad"}, method, [owner, trainer.lightning_module]):
            return f"{type(owner).__name__}.{hook}"
    return None


def _names(code: CodeType) -> Set[str]:
    """Returns the global names and attribute names that the code and its nested functions use."""
    return {*code.co_names}.union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def mentions(wanted: Set[str], function: Any, owners: List[Any]) -> bool:
    """Tells whether a function, or one that it may call, uses one of the ``wanted`` names.

    Methods are looked for on the ``owners``. The search goes only a few calls deep, so the answer is a guess.
    """
    return _mentions(wanted, function, owners, _DEPTH, set())


def _mentions(wanted: Set[str], function: Any, owners: List[Any], depth: int, seen: Set[Any]) -> bool:
    of_partial = getattr(function, "func", function)
    function = inspect.unwrap(getattr(function, "__func__", of_partial))
    if not isinstance(function, FunctionType) or function in seen:
        return False
    seen.add(function)
    names = _names(function.__code__) - _LEAVE_GRADIENTS_ALONE
    if names & wanted:
        return True
    if not depth:
        return False
    callees = _possible_callees(function, names, owners, seen)
    return any(_mentions(wanted, each, owners, depth - 1, seen) for each in callees)


def _possible_callees(function: FunctionType, names: Set[str], owners: List[Any], seen: Set[Any]) -> List[Any]:
    """Returns the functions that ``function`` can reach by the ``names`` in its code, its defaults or its closure."""
    found = [function.__globals__.get(name) for name in names]
    found += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if function.__closure__:
        found += inspect.getclosurevars(function).nonlocals.values()
    found += [inspect.getattr_static(owner, name, None) for owner in owners for name in names]
    for each in found:  # the list grows meanwhile, along chains such as `torch.nn.utils.clip_grad_norm_`
        if isinstance(each, ModuleType) and each not in seen:
            seen.add(each)
            found += [vars(each).get(name) for name in names]
    helpers = [each for each in found if not isinstance(each, (FunctionType, ModuleType, type(None)))]
    methods = [inspect.getattr_static(helper, name, None) for helper in helpers for name in names]
    return [each for each in (*found, *methods) if isinstance(each, (FunctionType, staticmethod))]

"""Patches what a step may use besides torch functions.

Outside a step of this thread, each patch acts as the original.
"""

import threading
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, Callable, ContextManager, Iterator, List

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from ..base.calls import map_tensors, tensors_in
from ..base.imports import import_poptorch
from ..base.modes import plain_torch
from ..base.patching import wrapped
from ..base.placement import ipus_of_hook
from ..base.private import (
    ENGINE,
    MAKE_SUBCLASS,
    SingleLevelFunction,
    block_arguments,
    compiler_settings,
    forward_pre_hooks,
    without_modes,
    without_subclasses,
    wrapped_layer,
)
from ..base.trust import transparent, trusted
from . import custom_functions, encoders, subclass_dispatch, subclasses, torchscript
from .engine import Engine
from .graph import Block
from .recorder import Recorder, active
from .rules import checks


def _in_steps(
    replacement: Callable, kind: Callable = lambda function: function, otherwise: Callable = lambda function: function
) -> Callable:
    """Returns a patch that calls ``replacement`` within a step, and the original elsewhere.

    ``replacement`` gets the recorder and the original before the arguments. ``kind`` is a decorator such as
    ``staticmethod``, and ``otherwise`` wraps the original.
    """

    def wrap(original: Callable) -> Any:
        outside_steps = otherwise(original)

        @wraps(original)
        def either(*args: Any, **kwargs: Any) -> Any:
            recorder = active()
            if recorder is None:
                return outside_steps(*args, **kwargs)
            return replacement(recorder, original, *args, **kwargs)

        return kind(either)

    return wrap


def _begin(recorder: Recorder, block: Block) -> None:
    recorder.tracker.place = recorder.tracker.place.then(block)


@trusted
def _start_block(recorder: Recorder, start: Callable, user_id: Any = None, ipu_id: Any = None) -> None:
    """Notes the start of a ``poptorch.Block``.

    A block lasts until the next begins, since the loss is marked after the last.
    """
    _begin(recorder, Block((user_id, ipu_id), ipu_id, partial(start, user_id, ipu_id)))


@trusted
def _call_block_hook(recorder: Recorder, call: Callable, hook: Any, *_: Any) -> None:
    """Notes the start of a block that ``poptorch.BeginBlock`` has put before a layer."""
    _begin(recorder, Block(hook, ipus_of_hook(hook)[0], partial(call, hook, None, ())))


def _call_block_function(recorder: Recorder, call: Callable, block: Any, *args: Any, **kwargs: Any) -> Any:
    import_poptorch().Block.start(*block_arguments(block))
    return wrapped_layer(block)(*args, **kwargs)


def _for_loop(recorder: Recorder, original: Callable, count: int, body: Callable, inputs: List[Tensor]) -> List[Tensor]:
    """Records ``poptorch.for_loop`` round by round."""
    for _ in range(count):
        inputs = tensors_in(body(*map(torch.clone, inputs)))
    return inputs


def _call_on_cpu(recorder: Recorder, call: Callable, layer: Any, *inputs: Tensor) -> Any:
    """Runs a layer in ``poptorch.CPU`` on the host, with the values of its inputs."""
    with plain_torch(), without_subclasses():
        inputs = map_tensors(inputs, recorder.read)
    with plain_torch():
        return wrapped_layer(layer)(*inputs)


def _checkpoint(recorder: Recorder, apply: Callable, function: Callable, preserves_state: bool, *args: Any) -> Any:
    """Records a checkpointed function as a plain one, since the IPU has its own ways to recompute.

    As in torch, the function has a gradient only if one of its arguments has.
    """
    with torch.set_grad_enabled(torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(args))):
        return function(*args)


def _apply_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Applies a custom function. ``Function.apply`` ends here, also if it was bound to a name before the run began."""
    recorder = active()
    with without_modes():
        if recorder is not None and recorder.uses_device(args):
            return custom_functions.apply(recorder, function, args, kwargs)
    return super(SingleLevelFunction, function).apply(*args, **kwargs)


def _check_recurrent_input(recorder: Recorder, check: Callable, layer: Any, input: Tensor, *args: Any) -> None:
    """Checks a recurrent layer's input, but not its type under the 16-bit modes.

    torch takes an input of another type than the weights only under its own autocast.
    """
    dtype = input.dtype if recorder.precision == "32-true" else layer.all_weights[0][0].dtype
    check(layer, torch.empty((), dtype=dtype).expand(input.shape), *args)


def _calling_modules(stock: Callable) -> Callable:
    """Returns a ``Module.__call__`` that lets the recorder replay a module's call."""

    @wraps(stock)
    @transparent
    def call(*args: Any, **kwargs: Any) -> Any:
        recorder = active()
        if recorder is None or recorder.call_module is None or recorder.tracker.log.witness is not None:
            return stock(*args, **kwargs)
        return recorder.call_module(stock, args, kwargs)

    return call


@contextmanager
def following_steps() -> Iterator[None]:
    """Applies all patches for the length of the block, which is one run."""
    poptorch = import_poptorch()
    (hook,) = forward_pre_hooks(poptorch.BeginBlock(nn.Identity())).values()
    patches = [
        (poptorch.Block, "start", _in_steps(_start_block, staticmethod)),
        (type(hook), "__call__", _in_steps(_call_block_hook)),
        (poptorch.LegacyBeginBlockFn, "__call__", _in_steps(_call_block_function)),
        (poptorch.CPU, "__call__", _in_steps(_call_on_cpu)),
        (poptorch, "for_loop", _in_steps(_for_loop)),
        (poptorch, "isRunningOnIpu", _in_steps(lambda *_: True)),
        (torch.utils.checkpoint.CheckpointFunction, "apply", _in_steps(_checkpoint, staticmethod)),
        (SingleLevelFunction, "apply", lambda _: classmethod(_apply_function)),
        (torch.autograd.Variable, ENGINE, Engine),
        (torch.ScriptFunction, "__call__", _in_steps(torchscript.run_script)),
        (torch.ScriptMethod, "__call__", _in_steps(torchscript.run_script)),
        (Tensor, "as_subclass", _in_steps(subclass_dispatch.as_subclass, otherwise=subclasses.with_real_values)),
        (Tensor, MAKE_SUBCLASS, _in_steps(subclass_dispatch.make_instance, staticmethod, subclasses.with_real_values)),
        (nn.Module, "__call__", _calling_modules),
        (nn.RNNBase, "check_input", _in_steps(_check_recurrent_input)),
        (torch.distributions.Distribution, "__init__", _in_steps(checks.make_distribution)),
        (nn.TransformerEncoder, "forward", _in_steps(encoders.forward)),
    ]
    with ExitStack() as stack:
        for owner, name, wrap in patches:
            stack.enter_context(wrapped(owner, name, wrap))
        yield


class _Disabled(int):
    """Stands for ``True`` in the compiler's settings, and counts the steps that rely on it.

    All threads share those settings in torch 2.0, while later each has its own.
    """

    lock = threading.Lock()
    before: Any
    steps = 0


@contextmanager
def _disabled(settings: Any) -> Iterator[None]:
    """Switches ``torch.compile`` off, and restores the setting when the last step that relies on that has ended."""
    with _Disabled.lock:
        switch = settings.disable
        if not isinstance(switch, _Disabled):
            switch = _Disabled(True)
            switch.before, settings.disable = settings.disable, switch
        switch.steps += 1
    try:
        yield
    finally:
        with _Disabled.lock:
            switch.steps -= 1
            if not switch.steps:
                settings.disable = switch.before


def without_torch_compile() -> ContextManager:
    """Returns a context for a step, in which a layer from ``torch.compile`` runs as the plain one."""
    settings = compiler_settings()
    return nullcontext() if settings is None else _disabled(settings)

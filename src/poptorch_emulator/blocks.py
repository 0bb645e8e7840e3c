"""Annotations that place operations on IPUs. They do nothing outside an executor's trace."""

from typing import Any, Callable, Optional

from torch import nn

from . import execution
from .device.tracer import Tracer
from .errors import createPoptorchError


def _begin(user_id: Optional[str], ipu_id: Optional[int]) -> None:
    placement = execution.begin_block(user_id, ipu_id)
    if Tracer.current is not None:
        Tracer.current.placement = placement


class Block(nn.Module):
    """Places the enclosed operations. After it ends, no IPU is active."""

    def __init__(self, user_id: Optional[str] = None, ipu_id: Optional[int] = None) -> None:
        super().__init__()
        self._user_id, self._ipu_id = user_id, ipu_id

    @staticmethod
    def useAutoId() -> None:
        execution.reset_auto_id()

    @staticmethod
    def start(user_id: Optional[str] = None, ipu_id: Optional[int] = None) -> None:
        _begin(user_id, ipu_id)

    def __enter__(self) -> None:
        Block.start(self._user_id, self._ipu_id)

    def __exit__(self, *exception: Any) -> None:
        if Tracer.current is not None:
            Tracer.current.placement = None


class _BlockHook:
    def __init__(self, user_id: Optional[str], ipu_id: Optional[int]) -> None:
        self._user_id, self._ipu_id = user_id, ipu_id

    def __call__(self, *module_and_inputs: Any) -> None:
        if self._user_id is None:
            self._user_id = execution.next_auto_id()
        _begin(self._user_id, self._ipu_id)

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self._user_id}, ipu_id={self._ipu_id})"


class LegacyBeginBlockFn(nn.Module):
    """What ``BeginBlock`` makes of a callable that is no module."""

    def __init__(self, layer_to_call: Callable, user_id: Optional[str] = None, ipu_id: Optional[int] = None) -> None:
        super().__init__()
        self._layer_to_call, self._user_id, self._ipu_id = layer_to_call, user_id, ipu_id
        self._begin_block = _BlockHook(user_id, ipu_id)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._begin_block()
        return self._layer_to_call(*args, **kwargs)


def BeginBlock(layer_to_call: Any, user_id: Optional[str] = None, ipu_id: Optional[int] = None) -> nn.Module:
    if not isinstance(layer_to_call, nn.Module):
        if not callable(layer_to_call):
            raise createPoptorchError(f"{layer_to_call!r} is not an instance of torch.nn.Module or function.")
        return LegacyBeginBlockFn(layer_to_call, user_id, ipu_id)
    if any(isinstance(hook, _BlockHook) for hook in layer_to_call._forward_pre_hooks.values()):
        raise createPoptorchError("This module has already been assigned to a block. Call `removeBlocks` first.")
    layer_to_call.register_forward_pre_hook(_BlockHook(user_id, ipu_id))
    return layer_to_call


def BlockFunction(user_id: Optional[str] = None, ipu_id: Optional[int] = None) -> Callable[[Callable], Callable]:
    def decorate(function: Callable) -> Callable:
        def in_block(*args: Any, **kwargs: Any) -> Any:  # PopTorch's wrapper hides the signature too
            with Block(user_id, ipu_id):
                return function(*args, **kwargs)

        return in_block

    return decorate


def removeBlocks(module: nn.Module) -> None:
    for hooks in (each._forward_pre_hooks for each in module.modules()):
        for key in [key for key, hook in hooks.items() if isinstance(hook, _BlockHook)]:
            del hooks[key]

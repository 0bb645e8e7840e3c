"""The namespace that ``import poptorch`` gives when the emulator is switched on."""

# ruff: noqa: F401, F403, F811
import copy
from typing import Any, Callable, List, Optional

import torch
from torch.utils.hooks import RemovableHandle

from . import enums, errors, ops, optim, options, profiling, saving, testing, wrappers
from .dataloader import AsynchronousDataAccessor, DataLoader
from .device import compiler
from .device.pool import ipuHardwareIsAvailable, ipuHardwareVersion
from .enums import *
from .errors import Error, RecoverableError, UnrecoverableError, createPoptorchError
from .executor import PoplarExecutor
from .hints import Attribute
from .log import setLogLevel
from .ops import *
from .options import *
from .options import Options
from .printing import module_repr, print
from .structure import ICustomArgParser, flattenTensorStructure, reconstructTensorStructure, registerCustomArgParser

# Saved executables carry it, and open only under the same one.
__version__ = "3.4.0-emulator"
__path__: List[str] = []


def _module_of(model: Any) -> torch.nn.Module:
    return model.model if isinstance(model, PoplarExecutor) else model


def trainingModel(
    model: Any, options: Optional[Options] = None, optimizer: Optional[torch.optim.Optimizer] = None
) -> PoplarExecutor:
    module = _module_of(model)
    if wrappers.is_wrapped(module):
        raise RuntimeError("Model has already been wrapped in 'poptorch.trainingModel'. Destroy that executor first.")
    return PoplarExecutor(copy.copy(module), options, True, __version__, optimizer, module)


def inferenceModel(model: Any, options: Optional[Options] = None) -> PoplarExecutor:
    return PoplarExecutor(copy.copy(_module_of(model)), options, False, __version__)


def load(filename: str, edit_opts_fn: Optional[Callable[[Options], None]] = None) -> PoplarExecutor:
    """Unpickles the file, as PopTorch does: open only files that you trust."""
    saved = saving.read(filename, __version__)
    assert saved.model is not None, (
        f"{filename} was saved with 'export_model=False'. Wrap the model again, then call `loadExecutable` on it."
    )
    if edit_opts_fn is not None:
        edit_opts_fn(saved.options)
    if saved.training:
        saved.optimizer.load_state_dict(saved.optimizer_state)
        executor = trainingModel(saved.model, saved.options, saved.optimizer)
    else:
        executor = inferenceModel(saved.model, saved.options)
    executor.loadExecutable(filename)
    if saved.rng_state is not None:
        executor.rng_state = saved.rng_state
    return executor


def _register(hooks: Any, hook: Callable[[], Any], kind: str) -> RemovableHandle:
    if not callable(hook):
        raise RuntimeError(f"{kind} hook must be callable, but it is {hook!r}.")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def registerPreCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    return _register(compiler.pre_compile_hooks, hook, "Pre-compile")


def registerPostCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    return _register(compiler.post_compile_hooks, hook, "Post-compile")


def getIpuTensorId(x: torch.Tensor) -> int:
    raise errors.not_emulated("getIpuTensorId", "the identifiers belong to PopTorch's compiled core")


def registerGeometricCustomArgParsers() -> None:
    raise errors.not_emulated("PopTorch Geometric", "that package needs the Poplar SDK")

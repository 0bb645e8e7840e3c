"""Every private name of torch and PopTorch that the IPU support uses.

A name that the installed torch lacks does not fail the import. It is added to ``MISSING``, which a Trainer checks.
"""

import ctypes
import sys
from importlib import import_module
from operator import attrgetter
from typing import Any, Collection, List

import torch
from torch import Tensor, nn

MISSING: List[str] = []


def _on(example: Any, name: str, owner: str = "") -> Any:
    """Returns the attribute at the dotted ``name``. If there is none, notes it in ``MISSING`` and returns a dummy."""
    try:
        return attrgetter(name)(example)
    except AttributeError:
        MISSING.append(f"{owner or type(example).__name__}.{name}")
        return object


def _find(module: str, name: str) -> Any:
    """Returns the attribute at the dotted ``name`` of a module, as :func:`_on` does."""
    try:
        return _on(import_module(module), name, module)
    except ImportError:
        return _on(None, name, module)


def _attribute(example: Any, name: str) -> Any:
    """Checks that ``example`` has the attribute, and returns a function that reads it from any such object."""
    _on(example, name)
    return attrgetter(name)


# Intercepting calls
without_modes = _find("torch", "_C.DisableTorchFunction")
without_subclasses = _find("torch", "_C.DisableTorchFunctionSubclass")
enable_modes = _find("torch", "_C._EnableTorchFunction")
are_subclasses_enabled = _find("torch", "_C._is_torch_function_enabled")
function_modes = _find("torch.overrides", "_get_current_function_mode_stack")
count_function_modes = _find("torch", "_C._len_torch_function_stack")
pop_function_mode = _find("torch.overrides", "_pop_mode")
push_function_mode = _find("torch.overrides", "_push_mode")
no_dispatch = _find("torch.utils._mode_utils", "no_dispatch")
count_dispatch_modes = _find("torch", "_C._len_torch_dispatch_stack")
dispatch_modes = _find("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack")
pop_dispatch_mode = _find("torch.utils._python_dispatch", "_pop_mode")
push_dispatch_mode = _find("torch.utils._python_dispatch", "_push_mode")
current_dispatch_mode = _find("torch.utils._python_dispatch", "_get_current_dispatch_mode")
without_dispatch_modes = _find("torch.utils._python_dispatch", "_disable_current_modes")
is_key_excluded = _find("torch", "_C._dispatch_tls_is_dispatch_key_excluded")
exclude_key = _find("torch", "_C._dispatch_tls_set_dispatch_key_excluded")
_has_transforms = _find("torch", "_C._are_functorch_transforms_active")
_dual_level = _attribute(import_module("torch.autograd.forward_ad"), "_current_level")


class DispatchMode(_find("torch.utils._python_dispatch", "TorchDispatchMode")):  # type: ignore[misc]
    """The base class of our dispatch modes, which do not make torch import its compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def is_transformed() -> bool:
    """Tells whether the caller is inside ``vmap`` or the like, or derives in forward mode."""
    return _has_transforms() or _dual_level(torch.autograd.forward_ad) >= 0


def compiler_settings() -> Any:
    """Returns the configuration of ``torch.compile``, or ``None`` if nobody has imported the compiler."""
    return getattr(sys.modules.get("torch._dynamo"), "config", None)


def is_cpu_autocast_enabled() -> bool:
    return torch.is_autocast_cpu_enabled() if _IS_AUTOCAST_ASKED_BY_NAME else torch.is_autocast_enabled("cpu")


_IS_AUTOCAST_ASKED_BY_NAME = torch.__version__ < "2.4"


# Operators
OpOverload = _find("torch._ops", "OpOverload")
OpOverloadPacket = _find("torch._ops", "OpOverloadPacket")
COMPOSITE = _find("torch", "_C.DispatchKey.CompositeImplicitAutograd")
has_kernel = _find("torch", "_C._dispatch_has_kernel_for_dispatch_key")
schema_of = _attribute(torch.ops.aten.clone.default, "_schema")
kernel_caller = _attribute(torch.ops.aten.clone.default, "_op_dk")
_qualified_name = _attribute(torch.ops.aten.clone, "_qualified_op_name")
to_dense = _find("torch", "ops.aten._to_dense.default")
unsafe_view = _find("torch", "ops.aten._unsafe_view.default")


def decompositions() -> Any:
    return import_module("torch._decomp").decomposition_table  # it takes a second, and most models need none of it


def owner_of(func: Any) -> str:
    """Returns the name of a function's module, or an operator's name with its library, such as ``aten::add``."""
    return _qualified_name(func) if isinstance(func, OpOverloadPacket) else getattr(func, "__module__", None) or ""


# Tensors
with torch.inference_mode(False):
    _TENSOR = torch.empty(0, device="cpu")
base_of = _attribute(_TENSOR, "_base")
version_of = _attribute(_TENSOR, "_version")
MAKE_SUBCLASS = "_make_subclass"
make_subclass = _find("torch", f"Tensor.{MAKE_SUBCLASS}")
has_storage = _find("torch", "_C._has_storage")
is_zero_tensor = _find("torch", "Tensor._is_zerotensor")
address_of = _attribute(_TENSOR.untyped_storage(), "_cdata")
_gradient_hooks = _attribute(_TENSOR, "_backward_hooks")


def count_references(storage: Any) -> int:
    """Returns how many tensors and storage objects refer to the storage's memory."""
    if hasattr(torch._C, "_storage_Use_Count"):
        return torch._C._storage_Use_Count(address_of(storage))
    # torch 2.0, which PopTorch needs, has no function for it. There the count follows the object's virtual table.
    return ctypes.c_size_t.from_address(address_of(storage) + ctypes.sizeof(ctypes.c_void_p)).value


def gradient_hooks(tensor: Tensor) -> List[Any]:
    return list((_gradient_hooks(tensor) or {}).values())


def may_have_hooks(tensors: Collection[Tensor]) -> bool:
    """Tells quickly whether any of the tensors may have a hook on its gradient."""
    return any(map(_gradient_hooks, tensors)) or (_HAS_ACCUMULATION_HOOKS and any(map(accumulation_hooks, tensors)))


_HAS_ACCUMULATION_HOOKS = hasattr(_TENSOR, "_post_accumulate_grad_hooks")


def accumulation_hooks(tensor: Tensor) -> List[Any]:
    """Returns the hooks that run after the tensor's gradient is accumulated. torch 2.0 has no such hooks."""
    return list((getattr(tensor, "_post_accumulate_grad_hooks", None) or {}).values())


# Autograd and TorchScript
SingleLevelFunction = _find("torch.autograd.function", "_SingleLevelFunction")
ENGINE = "_execution_engine"
_find("torch", f"autograd.Variable.{ENGINE}")
forget_optimizations = {
    kind: _on(kind, "_debug_flush_compilation_cache", kind.__name__)
    for kind in (torch.ScriptFunction, torch.ScriptMethod)
}
validates_arguments = _attribute(torch.distributions.Distribution, "_validate_args")

# Modules
_MODULE = nn.Module()
own_parameters = _attribute(_MODULE, "_parameters")
own_buffers = _attribute(_MODULE, "_buffers")
own_modules = _attribute(_MODULE, "_modules")
forward_pre_hooks = _attribute(_MODULE, "_forward_pre_hooks")
_backward_hooks = _attribute(_MODULE, "_backward_hooks")
_has_full_hooks = _attribute(_MODULE, "_is_full_backward_hook")
convert_module = _find("torch", "nn.Module._apply")
BatchNorm = _find("torch.nn.modules.batchnorm", "_BatchNorm")


def has_old_backward_hook(module: nn.Module) -> bool:
    """Tells whether the module has a hook from the deprecated ``register_backward_hook``."""
    return bool(_backward_hooks(module)) and not _has_full_hooks(module)


KEPT_WORKERS = "_iterator"  #: the attribute in which a `DataLoader` keeps its persistent workers


def forget_workers(loader: Any) -> None:
    """Makes a copy of a loader start its own persistent workers, instead of sharing the original's."""
    vars(loader)[KEPT_WORKERS] = None


# Optimizers
COUNTS_FOR_SCHEDULERS = "_opt_called", "_step_count"
_GLOBAL_HOOKS = [_find("torch.optim.optimizer", f"_global_optimizer_{when}_hooks") for when in ("pre", "post")]


def has_step_hooks(optimizer: Any) -> bool:
    own = vars(optimizer)
    return any((*_GLOBAL_HOOKS, own.get("_optimizer_step_pre_hooks"), own.get("_optimizer_step_post_hooks")))


def note_step(optimizer: Any) -> None:
    """Tells torch's schedulers that the optimizer has stepped. Its real ``step`` would read every weight."""
    optimizer._opt_called = True
    if hasattr(optimizer, "_step_count"):
        optimizer._step_count += 1


# PopTorch's wrappers, which are the same in 3.3 and 3.4
wrapped_layer = attrgetter("_layer_to_call")
block_arguments = attrgetter("_user_id", "_ipu_id")


# Loaders

InProcessIterator = _find("torch.utils.data.dataloader", "_SingleProcessDataLoaderIter")
WorkerIterator = _find("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter")
MapFetcher = _find("torch.utils.data._utils.fetch", "_MapDatasetFetcher")
collate = _find("torch.utils.data._utils.collate", "collate")
collate_rules = _find("torch.utils.data._utils.collate", "default_collate_fn_map")
WorkerError = _find("torch._utils", "ExceptionWrapper")
upcoming_indices = attrgetter("_sampler_iter")


def has_own_workers(loader: Any) -> bool:
    """Tells whether a loader has started persistent workers, or its class starts workers in its own way."""
    return loader._iterator is not None or type(loader)._get_iterator is not torch.utils.data.DataLoader._get_iterator


def set_upcoming_indices(batches: Any, indices: Any) -> None:
    """Replaces the iterator from which a loader's iterator takes the indices of its next batches."""
    batches._sampler_iter = indices


def wrap_fetcher(batches: Any, wrap: Any) -> None:
    """Replaces the object with which an in-process iterator makes its batches by ``wrap`` of that object."""
    batches._dataset_fetcher = wrap(batches._dataset_fetcher)


def batch_at(batches: Any, indices: Any) -> Any:
    """Makes the batch that an in-process iterator would make of these indices."""
    return batches._dataset_fetcher.fetch(indices)


ScriptModuleBase = _find("torch", "_C.ScriptModule")

# The namespaces of torch's C functions
TORCH_CORE = _find("torch", "_C")
TORCH_FUNCTIONS = [
    _find("torch", f"_C.{name}") for name in ("_VariableFunctions", "_fft", "_linalg", "_nn", "_special")
]
MODULE_STORES = "_parameters", "_buffers", "_modules"
add_to_each = _find("torch", "_foreach_add_")


def listed_blocks(options: Any) -> Any:
    """Returns the blocks that PopTorch's execution strategy names, which are none unless it has explicit stages."""
    return options._execution_strategy._block_map

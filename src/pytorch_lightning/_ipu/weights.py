"""Keeps the module's weights and the device's in step.

PopTorch gets mirrors of the weights, never the user's tensors, so it changes nothing in the user's module. While steps
run, the user's tensors belong to a watching subclass. The first use of their values ends the watch and fetches what
the device has trained; the next step then looks for edits. A run that uses none pays for neither.
"""

from contextlib import contextmanager
from itertools import chain
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from ..utilities.exceptions import MisconfigurationException

_READS_NO_VALUES = {
    "__hash__", "__len__", "device", "dim", "dtype", "element_size", "grad", "grad_fn", "is_cuda", "is_floating_point",
    "is_leaf", "is_sparse", "layout", "ndim", "nelement", "numel", "requires_grad", "shape", "size",
}  # fmt: skip


class Slot(NamedTuple):
    """Where the module holds a weight. A tied weight has several slots and one ``name``."""

    module: nn.Module
    store: Dict[str, Any]
    key: str
    name: str

    def set(self, tensor: Tensor) -> None:
        self.store[self.key] = tensor
        if isinstance(self.module, nn.RNNBase):  # it keeps a list of its weights, which `setattr` maintains
            setattr(self.module, self.key, tensor)


def function_name(func: Callable) -> str:
    """The name of a torch function, or of the tensor attribute that it reads."""
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def device_modules(root: nn.Module) -> Dict[str, nn.Module]:
    """All modules but the metrics, which stay on the host."""
    metrics = [module for module in root.modules() if isinstance(module, Metric)]
    on_host = {id(inner) for metric in metrics for inner in metric.modules()}
    return {path: module for path, module in root.named_modules() if id(module) not in on_host}


class Weights:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.tensors: Dict[str, Tensor] = {}
        self.mirrors: Dict[str, Tensor] = {}
        self.slots: List[Slot] = []
        self.batch_counters: Set[str] = set()  #: integer buffers that the device cannot advance, and never reads
        self.generation = 0  #: moves when the mirrors no longer fit what was compiled
        self._layout: Any = None
        self._stores: List[Dict[str, Any]] = []
        self._contents: List[Any] = []
        self._identities: List[int] = []
        self._aliases: List[Tensor] = []
        self._watched: List[Tuple[Tensor, type]] = []
        self._watching_classes: Dict[type, type] = {}
        self._fetch: Optional[Callable[[], None]] = None
        self._counted: Dict[str, int] = {}
        self._micro_batches = 0
        self.refresh()

    def is_untouched(self) -> bool:
        return bool(self._watched) and self._identities == list(map(id, chain(*map(dict.values, self._stores))))

    def refresh(self) -> bool:
        """Takes over what the host has changed, and tells whether it changed any values."""
        self.pull()
        self._collect()
        layout = [(name, tensor.shape, tensor.dtype, type(tensor)) for name, tensor in self.tensors.items()]
        layout += [(path, id(module)) for path, module in self._module.named_modules()]  # type: ignore[misc]
        with torch.inference_mode(False), torch.no_grad():
            if layout == self._layout:
                edited = [name for name, t in self.tensors.items() if not _same_values(t, self.mirrors[name])]
                for name in edited:
                    self.mirrors[name].copy_(self.tensors[name])
                edited = [name for name in edited if name not in self.batch_counters]
                if all(self.tensors[name].is_floating_point() for name in edited):  # other buffers are compiled in
                    return bool(edited)
            self._layout = layout
            self.mirrors = {name: _mirror(name, tensor) for name, tensor in self.tensors.items()}
            self.generation += 1
        return True

    def _collect(self) -> None:
        self.tensors, self.slots, self.batch_counters = {}, [], set()
        names: Dict[int, str] = {}
        modules = device_modules(self._module)
        for path, module in modules.items():
            for store in (module._parameters, module._buffers):
                for key, tensor in store.items():
                    if tensor is not None and nn.parameter.is_lazy(tensor):
                        raise MisconfigurationException(
                            f"The lazy weight `{path}.{key}` has no shape yet. Call the model once in `setup`."
                        )
                    if tensor is not None and tensor.numel():
                        name = names.setdefault(id(tensor), f"{path}.{key}".lstrip("."))
                        self.tensors[name] = tensor
                        self.slots.append(Slot(module, store, key, name))
                        if key == "num_batches_tracked":
                            self.batch_counters.add(name)
        # Assigning a new weight or module touches no old one, so each step compares their identities.
        self._stores = [
            store
            for each in modules.values()
            for store in (each._parameters, each._buffers, each._modules)
            if store or hasattr(each, "__len__")  # a container may be filled later
        ]
        self._contents = list(chain(*map(dict.values, self._stores)))
        self._identities = list(map(id, self._contents))

    def mark_stale(self, fetch: Callable[[], None], counted: Dict[str, int], micro_batches: int) -> None:
        """``fetch`` brings the mirrors up to date. Each micro-batch has added ``counted`` to the batch counters."""
        self._fetch, self._counted = fetch, counted
        self._micro_batches += micro_batches

    def find_aliases(self, owners: List[Any]) -> None:
        """Also watches the views of the weights that ``owners`` keep, as a callback may keep a ``state_dict()``."""
        weights = {id(tensor) for tensor in self.tensors.values()}
        kept = {id(t): t for owner in owners for t in _tensors_in(vars(owner), depth=3) if id(t) not in weights}
        with torch._C.DisableTorchFunctionSubclass():
            storages = {_storage(tensor) for tensor in self.tensors.values()}
            aliases = [tensor for tensor in kept.values() if not tensor.is_sparse and _storage(tensor) in storages]
        if list(map(id, aliases)) != list(map(id, self._aliases)):
            self.pull()
            self._aliases = aliases

    def watch(self) -> None:
        if not self._watched:
            self._watched = [(tensor, type(tensor)) for tensor in (*self.tensors.values(), *self._aliases)]
            for tensor, plain in self._watched:
                tensor.__class__ = self._watching_class(plain)

    def pull(self) -> None:
        """Ends the watch, with the device's values in the module."""
        watched, self._watched = self._watched, []
        for tensor, plain in watched:
            tensor.__class__ = plain
        fetch, self._fetch = self._fetch, None
        if fetch is None:
            return
        fetch()
        micro_batches, self._micro_batches = self._micro_batches, 0
        for name, tensor in self.tensors.items():
            mirror = self.mirrors[name]
            if name in self._counted:
                mirror += self._counted[name] * micro_batches
            if tensor.dtype != torch.double or not _same_values(tensor, mirror):
                tensor.data.copy_(mirror)

    def _watching_class(self, plain: type) -> type:
        def torch_function(cls: type, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function_name(func) not in _READS_NO_VALUES and getattr(func, "__self__", None) is not Tensor.grad:
                self.pull()
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

        def after_pull(name: str) -> Callable:
            def method(tensor: Tensor, *args: Any) -> Any:
                self.pull()
                return getattr(plain, name)(tensor, *args)

            return method

        if plain not in self._watching_classes:
            members = {name: after_pull(name) for name in ("__deepcopy__", "__reduce_ex__")}
            members["__torch_function__"] = classmethod(torch_function)  # type: ignore[assignment]
            self._watching_classes[plain] = type(plain.__name__, (plain,), members)
        return self._watching_classes[plain]

    def build_root(self, root: nn.Module, trained: Set[str]) -> Dict[str, nn.Parameter]:
        """Registers the mirrors on ``root`` under the module's own names, and returns the parameters."""
        parameters = {}
        for name, mirror in self.mirrors.items():
            *path, key = name.split(".")
            holder = root
            for part in path:
                holder = holder._modules.setdefault(part, nn.Module())  # type: ignore[assignment]
            # Each executor wraps its tensors in classes of its own, so each gets its own views of the mirrors.
            if isinstance(self.tensors[name], nn.Parameter) and mirror.is_floating_point():
                parameters[name] = holder._parameters[key] = nn.Parameter(mirror, requires_grad=name in trained)
            else:
                holder._buffers[key] = mirror.detach()
        return parameters

    @contextmanager
    def swapped(self, replacements: Dict[str, Tensor]) -> Iterator[None]:
        try:
            for slot in self.slots:
                slot.set(replacements[slot.name])
            yield
        finally:
            for slot in self.slots:
                slot.set(self.tensors[slot.name])


def _tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, depth - 1)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _mirror(name: str, tensor: Tensor) -> Tensor:
    is_trainable_double = tensor.dtype == torch.double and isinstance(tensor, nn.Parameter)
    if is_trainable_double or tensor.dtype == torch.bfloat16 or tensor.is_complex():
        raise MisconfigurationException(
            f"The weight `{name}` is {tensor.dtype}, which an IPU does not have. Call `.float()` on the model."
        )
    dtype = torch.float if tensor.dtype == torch.double else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor)


def _same_values(tensor: Tensor, mirror: Tensor) -> bool:
    return torch.equal(tensor.detach().to(mirror.dtype), mirror)

"""Keeps the module's weights and the device's in step.

PopTorch gets mirrors of the weights, never the user's tensors, so it changes nothing in the user's module. While steps
run, the user's tensors and their views belong to a watching subclass. The first use of their values fetches what the
device has trained and ends the watch; the next step then looks for edits. A run that uses none pays for neither.
"""

import sys
from contextlib import contextmanager
from itertools import chain
from typing import Any, Callable, Collection, Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from ..utilities.exceptions import MisconfigurationException
from .interrupts import uninterrupted
from .views import Views, overlapping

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
    """A module's parameters and buffers. Whichever method an exception cuts short can be called again."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.tensors: Dict[str, Tensor] = {}
        self.mirrors: Dict[str, Tensor] = {}
        self.slots: List[Slot] = []
        self.batch_counters: Set[str] = set()  #: integer buffers that the device cannot advance, and never reads
        self.generation = 0  #: moves when the mirrors no longer fit what was compiled
        self.are_edited = False  #: whether the mirrors have values that the device lacks
        self._layout: Any = None
        self._overlaps: List[Tuple[str, str]] = []
        self._stores: List[Dict[str, Any]] = []
        self._contents: List[Any] = []
        self._identities: List[int] = []
        self._views = Views()
        self._is_watching = self._is_swapped = False
        self._watched: List[Tuple[Tensor, type]] = []
        self._watching_classes: Dict[type, type] = {}
        self._fetch: Optional[Callable[[], None]] = None
        self.refresh()

    def is_untouched(self) -> bool:
        return self._is_watching and self._identities == list(map(id, chain(*map(dict.values, self._stores))))

    def refresh(self) -> None:
        """Takes over what the host has changed."""
        self.pull()
        self._collect()
        self._overlaps = overlapping(self.tensors)
        layout: List[Any] = [(name, tensor.shape, tensor.dtype, type(tensor)) for name, tensor in self.tensors.items()]
        layout += [*((path, id(module)) for path, module in self._module.named_modules()), self._overlaps]
        with torch.inference_mode(False), torch.no_grad():
            if layout == self._layout:
                edited = [name for name, t in self.tensors.items() if not _same_values(t, self.mirrors[name])]
                used = [name for name in edited if name not in self.batch_counters]
                if all(self.tensors[name].is_floating_point() for name in used):  # other buffers are compiled in
                    self.are_edited |= bool(used)
                    for name in edited:
                        self.mirrors[name].copy_(self.tensors[name])
                    return
            mirrors = {name: _mirror(name, tensor) for name, tensor in self.tensors.items()}
            self._layout, self.mirrors, self.generation = layout, mirrors, self.generation + 1

    def _collect(self) -> None:
        tensors, slots = {}, []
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
                        tensors[name] = tensor
                        slots.append(Slot(module, store, key, name))
        self.tensors, self.slots = tensors, slots
        self.batch_counters = {slot.name for slot in slots if slot.key == "num_batches_tracked"}
        # Assigning a new weight or module touches no old one, so each step compares their identities.
        self._stores = [
            store
            for each in modules.values()
            for store in (each._parameters, each._buffers, each._modules)
            if store or hasattr(each, "__len__")  # a container may be filled later
        ]
        self._contents = list(chain(*map(dict.values, self._stores)))
        self._identities = list(map(id, self._contents))

    def require_own_memory(self, changed: Collection[str]) -> None:
        """Refuses to change a weight on the device if, on the host, that would change another."""
        for first, second in self._overlaps:
            if first in changed or second in changed:
                raise MisconfigurationException(
                    f"The weights `{first}` and `{second}` share memory, but on an IPU each has its own, so they would"
                    " come apart. To tie them, assign one `nn.Parameter` to both places, or keep one and take the view"
                    " in `forward`, as in `F.linear(x, self.encoder.weight.t())`. To part them, `.clone()` one."
                )

    @property
    def is_stale(self) -> bool:
        return self._fetch is not None

    def mark_stale(self, fetch: Callable[[], None]) -> None:
        """``fetch`` brings the mirrors up to date, however often it is called."""
        self._fetch = fetch

    def watch(self) -> None:
        if self._is_watching:
            return
        self._unwatch()
        weights = list(self.tensors.values())
        self._views.update(weights)  # no new view can be taken without ending the watch
        self._watched = [(tensor, type(tensor)) for tensor in (*weights, *self._views.known)]
        for tensor, plain in self._watched:
            tensor.__class__ = self._watching_class(plain)
        self._is_watching = True

    def _unwatch(self) -> None:
        self._is_watching = False
        for tensor, plain in self._watched:
            tensor.__class__ = plain
        self._watched = []

    def serve_unwatched_views(self) -> None:
        """Nothing tells when those are read or written, so the weights must be current between any two steps."""
        if self._views.are_incomplete:
            self.pull()

    @uninterrupted
    def pull(self) -> None:
        """Ends the watch, with the device's values in the module."""
        if self._fetch is not None:
            self._fetch()
            with torch._C.DisableTorchFunctionSubclass():
                for name, tensor in self.tensors.items():
                    # A copy would round a float64 constant, and torch refuses to write to an expanded one.
                    is_delicate = tensor.dtype == torch.double or 0 in tensor.stride()
                    if not (is_delicate and _same_values(tensor, self.mirrors[name])):
                        tensor.data.copy_(self.mirrors[name])
            self._fetch = None
        self._unwatch()

    def release(self) -> None:
        """Leaves the module with its own plain tensors, whether or not the device could be read."""
        self._fetch, self._views = None, Views()
        self._unwatch()
        self.unswap()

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

        def detach(tensor: Tensor) -> Tensor:
            self.pull()
            # `nn.Parameter(weight)` has seen a subclass, and requires its `detach` to keep the type.
            is_for_parameter = plain is nn.Parameter and sys._getframe(1).f_code is nn.Parameter.__new__.__code__
            return nn.Parameter(tensor, requires_grad=False) if is_for_parameter else tensor.detach()

        if plain not in self._watching_classes:
            members = {name: after_pull(name) for name in ("__deepcopy__", "__reduce_ex__")}
            members.update(__torch_function__=classmethod(torch_function), detach=detach)  # type: ignore[call-overload]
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
            self._is_swapped = True
            for slot in self.slots:
                slot.set(replacements[slot.name])
            yield
        finally:
            self.unswap()

    def unswap(self) -> None:
        for slot in self.slots if self._is_swapped else ():
            slot.set(self.tensors[slot.name])
        self._is_swapped = False


def _mirror(name: str, tensor: Tensor) -> Tensor:
    is_trainable_double = tensor.dtype == torch.double and isinstance(tensor, nn.Parameter)
    if is_trainable_double or tensor.dtype == torch.bfloat16 or tensor.is_complex():
        raise MisconfigurationException(
            f"The weight `{name}` is {tensor.dtype}, which an IPU does not have. Call `.float()` on the model."
        )
    dtype = torch.float if tensor.dtype == torch.double else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor)


def _same_values(tensor: Tensor, mirror: Tensor) -> bool:
    return torch.equal(tensor.data.to(mirror.dtype), mirror)

"""The tensors that a step holds in place of what the device has yet to compute."""

from typing import Any, Callable, List, NamedTuple, Optional, Protocol, Tuple

import torch
from torch import Tensor

from ..base.calls import Arguments, Keywords, find, function_name
from ..base.modes import plain_torch
from ..base.private import make_subclass, without_subclasses
from .graph import Value

#: These attributes and methods give the same for a stand-in as for the real tensor, so they need no values.
METADATA = {
    "__hash__", "__len__", "_backward_hooks", "_base", "_cdata", "_has_compatible_shallow_copy_type", "_is_view",
    "_version", "device", "dim", "dtype", "element_size", "get_device", "grad_fn", "has_names", "is_complex", "is_conj",
    "is_cpu", "is_cuda", "is_floating_point", "is_inference", "is_ipu", "is_leaf", "is_meta", "is_mkldnn", "is_mps",
    "is_neg", "is_nested", "is_quantized", "is_signed", "is_sparse", "is_sparse_csr", "is_xla", "is_xpu", "itemsize",
    "layout", "names", "nbytes", "ndim", "ndimension", "nelement", "numel", "output_nr", "requires_grad", "result_type",
    "retains_grad", "shape", "size",
}  # fmt: skip


class OwningStep(Protocol):
    """The ``Step`` that a stand-in belongs to, and that gives it its values. That class documents each member."""

    is_running: bool
    on_host: List["Memory"]

    def hold(self, stand_in: Tensor) -> None: ...

    def read(self, value: Value) -> Any: ...

    def owe(self, value: Value, later: Any) -> Callable[[], Any]: ...

    def fill(self, stand_in: "StandIn") -> None: ...

    def write_back(self, memory: "Memory") -> None: ...

    def call_outside_step(self, func: Callable, args: Arguments, kwargs: Keywords) -> Any: ...


class Memory:
    """Stands for the storage that a tensor and its views share. A write through any of them gives it a new value.

    The tracker makes a memory only for a tensor that is viewed or written to.
    """

    __slots__ = ("blank", "host", "link", "parts", "root", "step", "value", "weight")

    def __init__(self, step: OwningStep, value: Value, weight: Optional[str] = None) -> None:
        self.step = step
        self.value = value  #: the present contents of the whole memory
        self.weight = weight  #: the name of the weight whose memory it is
        self.host: Optional[Tensor] = None  #: the real memory that has to get the last value
        self.blank: Optional[Tensor] = None  #: keeps addresses free for it, once a step has asked for one
        self.root = 0  #: the identity of the real tensor whose history ``value`` has
        self.link: Optional[Link] = None  #: set if it is a copy that stands for a view
        self.parts: Tuple[Value, ...] = ()  #: what has been written into it with a gradient


class Alias:
    """Stands for a tensor that shares a memory's contents but not its history, as a detached tensor does.

    The views of that tensor have the same alias.
    """

    __slots__ = ("has_own_version", "history", "seen")

    def __init__(self, has_own_version: bool = False) -> None:
        self.has_own_version = has_own_version  #: as ``.data`` has, so that torch does not notice a write
        self.history: Optional[Value] = None  #: the whole memory, once a gradient passes through the alias
        self.seen: Optional[Value] = None  #: the memory's value that ``history`` is equal to


class Link(NamedTuple):
    """Ties a copy to its source, so that a write to either reaches the other.

    In torch the copy is a view whose ``positions`` along ``dim`` change from step to step. Without ``positions`` it is
    all of the source, which has been assigned to its ``.data``.
    """

    source: "Handle"
    dim: int
    positions: Optional[Value]
    seen: Value  #: the source's value when the copy was taken


class Handle:
    """Says what one tensor of a step stands for.

    If the handle has a memory, a write may have outdated ``value``. ``Tracker.current`` brings it up to date.
    """

    __slots__ = ("alias", "base", "memory", "step", "value")

    def __init__(
        self, step: OwningStep, value: Value, memory: Optional[Memory] = None, alias: Optional[Alias] = None
    ) -> None:
        self.step, self.value, self.memory, self.alias = step, value, memory, alias
        self.base = None if memory is None else memory.value  #: the memory's value when `value` was taken from it


class StandIn(Tensor):
    """A tensor that has a shape and a type, and no contents yet.

    Once the device has run, the same object turns into a plain tensor with the contents.
    """

    handle: Handle
    own_class: type  #: only if it has been an instance of a user's subclass, and is going to be one again

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Handles a torch call outside a step, such as a hook's. Within a step, the recorder sees all calls first."""
        if function_name(func) in METADATA:
            with without_subclasses():
                return func(*args, **(kwargs or {}))
        stand_ins = find((args, kwargs), StandIn)
        return stand_ins[0].handle.step.call_outside_step(func, args, kwargs or {})


def make(handle: Handle, requires_grad: bool) -> StandIn:
    """Returns a new stand-in for the handle. The caller has to tell the step to hold it."""
    value = handle.value
    if value.template is None:
        with plain_torch(), torch.inference_mode(False):
            value.template = torch.zeros((), dtype=value.form.dtype, device="cpu").expand(value.form.shape)
    stand_in = make_subclass(StandIn, value.template, requires_grad)
    stand_in.handle = handle
    return stand_in


def become(stand_in: StandIn, values: Optional[Tensor]) -> None:
    """Turns a stand-in into a real tensor with these ``values``. With ``None`` it keeps the memory that it has."""
    stand_in.__class__ = Tensor  # type: ignore[assignment]
    del stand_in.handle
    if stand_in.requires_grad and stand_in.is_leaf:
        stand_in.requires_grad = False
    if values is not None:
        stand_in.data = values
    if "own_class" in vars(stand_in):
        stand_in.__class__ = vars(stand_in).pop("own_class")

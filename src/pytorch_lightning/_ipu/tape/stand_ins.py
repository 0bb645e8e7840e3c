"""The tensors that a step holds in place of what the device has yet to compute."""

from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Optional, Tuple

import torch
from torch import Tensor

from ..base.calls import find, function_name
from ..base.modes import plain_torch
from ..base.private import make_subclass, without_subclasses
from .graph import Value

if TYPE_CHECKING:
    from .step import Step

#: What these tell is the same for a stand-in and for its value.
METADATA = {
    "__hash__", "__len__", "_backward_hooks", "_base", "_cdata", "_has_compatible_shallow_copy_type", "_is_view",
    "_version", "device", "dim", "dtype", "element_size", "get_device", "grad_fn", "has_names", "is_complex", "is_conj",
    "is_cpu", "is_cuda", "is_floating_point", "is_inference", "is_ipu", "is_leaf", "is_meta", "is_mkldnn", "is_mps",
    "is_neg", "is_nested", "is_quantized", "is_signed", "is_sparse", "is_sparse_csr", "is_xla", "is_xpu", "itemsize",
    "layout", "names", "nbytes", "ndim", "ndimension", "nelement", "numel", "output_nr", "requires_grad", "result_type",
    "retains_grad", "shape", "size",
}  # fmt: skip


class Memory:
    """What a tensor and its views share. A write through any of them gives it a new value."""

    __slots__ = ("blank", "host", "link", "parts", "root", "step", "value", "weight")

    def __init__(self, step: "Step", value: Value, weight: Optional[str] = None) -> None:
        self.step, self.value, self.weight = step, value, weight
        self.host: Optional[Tensor] = None  #: the real memory that has to get the last value
        self.blank: Optional[Tensor] = None  #: keeps addresses free for it, once a step has asked for one
        self.root = 0  #: the identity of the real tensor whose history ``value`` has
        self.link: Optional[Link] = None
        self.parts: Tuple[Value, ...] = ()  #: what has been written into it with a gradient


class Alias:
    """A tensor that shares a memory's values but not its history, together with the views of that tensor."""

    __slots__ = ("has_own_version", "history", "seen")

    def __init__(self, has_own_version: bool = False) -> None:
        self.has_own_version = has_own_version  #: as ``.data`` has, so that torch does not notice a write
        self.history: Optional[Value] = None  #: the whole memory, once a gradient passes through the alias
        self.seen: Optional[Value] = None  #: the memory's value that ``history`` is equal to


class Link(NamedTuple):
    """Ties a copy to its source. In torch it is a view whose place changes from step to step.

    Without ``positions`` it is all of the source, which has been assigned to its ``.data``.
    """

    source: "Handle"
    dim: int
    positions: Optional[Value]
    seen: Value  #: the source's value when the copy was taken


class Handle:
    """What one tensor of the step stands for."""

    __slots__ = ("alias", "base", "memory", "step", "value")

    def __init__(
        self, step: "Step", value: Value, memory: Optional[Memory] = None, alias: Optional[Alias] = None
    ) -> None:
        self.step, self.value, self.memory, self.alias = step, value, memory, alias
        self.base = None if memory is None else memory.value  #: the memory's value when `value` was taken from it


class StandIn(Tensor):
    """Has a shape and a type. Once the device has run, it turns into a plain tensor with the values."""

    handle: Handle
    own_class: type  #: only if it has been an instance of a user's subclass, and is going to be one again

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only reached outside the step, which intercepts all calls itself."""
        if function_name(func) in METADATA:
            with without_subclasses():
                return func(*args, **(kwargs or {}))
        stand_ins = find((args, kwargs), StandIn)
        return stand_ins[0].handle.step.supplier.call_outside_step(func, args, kwargs or {})


def make(handle: Handle, requires_grad: bool) -> StandIn:
    value = handle.value
    if value.template is None:
        with plain_torch(), torch.inference_mode(False):
            value.template = torch.zeros((), dtype=value.form.dtype, device="cpu").expand(value.form.shape)
    stand_in = make_subclass(StandIn, value.template, requires_grad)
    stand_in.handle = handle
    return stand_in


def become(stand_in: StandIn, values: Optional[Tensor]) -> None:
    """Without ``values``, it has its own."""
    stand_in.__class__ = Tensor  # type: ignore[assignment]
    del stand_in.handle
    if stand_in.requires_grad and stand_in.is_leaf:
        stand_in.requires_grad = False
    if values is not None:
        stand_in.data = values
    if "own_class" in vars(stand_in):
        stand_in.__class__ = vars(stand_in).pop("own_class")

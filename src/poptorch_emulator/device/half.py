"""float16: each operator computes in float32, and rounds. The CPU's own half kernels are missing or very slow."""

import math
import weakref
from typing import Any, Callable, Dict, Iterable, List, Optional, Tuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from .graph import Graph, as_list, leaves, substitute
from .overflow import LARGEST_HALF, saturated
from .recorder import call, storage_of, written_tensors

aten = torch.ops.aten
_SLICE = 1 << 17  # elements

# These move values without computing any, and have half kernels on every torch.
_NATIVE = {
    "_to_copy", "_unsafe_view", "cat", "clone", "copy_", "embedding", "empty", "empty_like", "empty_strided", "fill_",
    "full", "full_like", "index", "index_select", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros",
    "ones", "ones_like", "scalar_tensor", "select_backward", "slice_backward", "stack", "unsafe_split",
    "unsafe_split_with_sizes", "zero_", "zeros", "zeros_like",
}  # fmt: skip
# Their results are among their operands' values or zero, so rounding changes nothing.
EXACT = {"relu", "relu_", "threshold_backward", "max_pool2d_with_indices", "neg", "abs"}
# They follow their activation's type, and return float32 statistics after their result.
_NORMS = {"native_batch_norm", "native_layer_norm", "native_group_norm"}
_FOLLOW_FIRST_OPERAND = {*_NORMS, *(f"{norm}_backward" for norm in _NORMS), "mm", "bmm"}


def round_nearest(tensor: Tensor) -> Tensor:
    return saturated(tensor).half()


def narrow(tensor: Tensor) -> Tensor:
    """For values that need no rounding."""
    return tensor.half()


def round_stochastically(tensor: Tensor) -> Tensor:
    """Picks one of the two neighbouring halves, with the odds that make the mean exact."""
    exponent = torch.frexp(tensor)[1].clamp_(-13, 16)
    spacing = torch.exp2((exponent - 11).float())
    steps = tensor / spacing
    below = steps.floor()
    rounded = (below + (torch.rand_like(steps) < steps - below)) * spacing
    return torch.empty_like(tensor, dtype=torch.half).copy_(saturated(rounded))


def widen(tensor: Tensor) -> Tensor:
    return tensor.float()


CONVERSIONS = (narrow, round_nearest, widen)


def slices(*tensors: Tensor) -> Iterable[Tuple[Tensor, ...]]:
    """The same parts of each tensor, small enough that several passes over them stay in the cache."""
    if tensors[0].numel() <= _SLICE or not all(tensor.is_contiguous() for tensor in tensors):
        return [tensors]
    return zip(*(tensor.view(-1).split(_SLICE) for tensor in tensors))


def copy_rounded(wide: Tensor, source: Tensor) -> Tensor:
    """Gives ``wide`` the float16 values of ``source``, which may be ``wide`` itself."""
    for target, part in slices(wide, source):
        target.copy_(round_nearest(part))
    return wide


def write_rounded(target: Tensor, source: Tensor) -> Tensor:
    return target.copy_(saturated(source) if target.dtype == torch.half else source)


def saturate_writes(graph: Graph) -> None:
    """Comes after the passes that look for ``copy_`` among the roundings."""
    for node in graph.nodes:
        if node.op is aten.copy_.default and [value.dtype for value in node.reads] == [torch.half, torch.float]:
            node.op, node.args = write_rounded, node.args[:2]


def mean_in_half(tensor: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """PopART sums and divides in the operand's type, and the count is a float16 constant too."""
    total = tensor.sum(dim or list(range(tensor.dim())), keepdim)
    count = tensor.numel() // total.numel()
    return total / (count if count <= LARGEST_HALF else math.inf)


def is_view(op: Callable) -> bool:
    if not isinstance(op, OpOverload):
        return False
    aliases = [each.alias_info for each in op._schema.returns if each.alias_info is not None]
    return torch.Tag.inplace_view in op.tags or any(not alias.is_write for alias in aliases)


def _gives_half(name: str, tensors: List[Tensor], dtypes: List[torch.dtype]) -> bool:
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    if dtypes:
        return dtypes[0] == torch.half
    if name in _FOLLOW_FIRST_OPERAND:
        return floats[0].dtype == torch.half
    return all(tensor.dtype == torch.half for tensor in [each for each in floats if each.dim()] or floats)


class Widening:
    """Runs an operator as conversions and a float32 operator, each of them through ``run``."""

    def __init__(self, run: Callable = call, stochastic: bool = False, remembers: bool = True) -> None:
        """If it ``remembers``, a tensor that several operators read is converted once."""
        self._run, self._remembers = run, remembers
        self._round = round_stochastically if stochastic else round_nearest
        self._wide: Dict[int, Dict[int, Tuple[Tensor, weakref.ref]]] = {}  # by storage, then by the half tensor

    def __call__(self, op: OpOverload, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
        name = op.__name__.split(".")[0]
        tensors, dtypes = leaves((args, kwargs), Tensor), leaves((args, kwargs), torch.dtype)
        written = written_tensors(op, args, kwargs)
        if name == "_to_copy" and dtypes == [torch.half] and args[0].dtype == torch.float:
            return self._run(self._round, args, {})
        if name in _NATIVE or is_view(op) or torch.half not in (*dtypes, *(each.dtype for each in tensors)):
            result = self._run(op, args, kwargs)
            for tensor in written:
                self.forget(tensor)
            return result

        wide = {id(tensor): self._widened(tensor) for tensor in tensors}
        operands = substitute((args, kwargs), Tensor, lambda tensor: wide[id(tensor)])
        operands = substitute(operands, torch.dtype, lambda dtype: torch.float if dtype == torch.half else dtype)
        result = self._run(op, *operands)

        originals = {id(wide[id(tensor)]): tensor for tensor in written}
        for tensor in written:
            self._write_back(tensor, wide[id(tensor)], name)
        to_half = _gives_half(name, tensors, dtypes)
        narrowed = [
            originals[id(item)] if id(item) in originals else self._narrowed(item, name, to_half, position)
            for position, item in enumerate(as_list(result))
        ]
        return type(result)(narrowed) if isinstance(result, (list, tuple)) else narrowed[0]

    def _widened(self, tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.half:
            return tensor
        known = self._wide.get(storage_of(tensor), {}).get(id(tensor))
        return self._remember(tensor, self._run(widen, (tensor,), {})) if known is None else known[0]

    def _remember(self, half: Tensor, wide: Tensor) -> Tensor:
        """Keeps ``wide`` until ``half`` is changed or freed."""
        known, identity = self._wide.setdefault(storage_of(half), {}), id(half)
        if self._remembers:
            known[identity] = wide, weakref.ref(half, lambda _: known.pop(identity, None))
        return wide

    def forget(self, tensor: Optional[Tensor] = None) -> None:
        """Frees the float32 forms of all that shares memory with ``tensor``, or else of everything."""
        for storage in list(self._wide) if tensor is None else [storage_of(tensor)]:
            self._wide.pop(storage, {}).clear()

    def _write_back(self, tensor: Tensor, wide: Tensor, name: str) -> None:
        self.forget(tensor)
        if wide is tensor:
            return
        nearest = name in EXACT or self._round is round_nearest
        self._run(aten.copy_.default, (tensor, wide if nearest else self._run(self._round, (wide,), {})), {})
        if name in EXACT:
            self._remember(tensor, wide)

    def _narrowed(self, item: Optional[Tensor], name: str, to_half: bool, position: int) -> Optional[Tensor]:
        if not (to_half and isinstance(item, Tensor) and item.dtype == torch.float) or (name in _NORMS and position):
            return item
        half = self._run(narrow if name in EXACT else self._round, (item,), {})
        if name in EXACT:
            self._remember(half, item)
        return half

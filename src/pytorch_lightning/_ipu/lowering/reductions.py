"""Rewrites the operators that reduce, sort or scan along dimensions.

PopART cannot derive an operator if one of its outputs has no gradient. So indices come from the detached operand, and
the values are gathered with them.
"""

import math
from functools import partial
from typing import Any, Callable, List, Optional, Tuple

import torch
from torch import Tensor

from .builder import REWRITES, emit, has_gradient, rewrite
from .pointwise import cast, copy_of, real, widened


def axis(tensor: Tensor, dim: int) -> int:
    """Returns ``dim`` counted from the front."""
    return dim % max(tensor.dim(), 1)


def _axes(tensor: Tensor, dim: Any) -> List[int]:
    """Returns the dimensions that a reduction's ``dim`` names, in order. ``None`` and an empty list name all."""
    dims = [dim] if isinstance(dim, int) else dim or range(tensor.dim())
    return sorted(axis(tensor, each) for each in dims) if tensor.dim() else []


def _count(tensor: Tensor, dim: Any) -> int:
    """Returns how many elements go into each result of a reduction."""
    return torch.Size([tensor.shape[each] for each in _axes(tensor, dim)]).numel()


def _squeezed(kept: Tensor, tensor: Tensor, dim: Any, keepdim: bool) -> Tensor:
    """Removes the reduced dimensions from ``kept``, which is a reduction of ``tensor``, unless ``keepdim`` is set."""
    dims = _axes(tensor, dim)
    return kept if keepdim else kept.reshape([size for each, size in enumerate(kept.shape) if each not in dims])


def _reduce(name: str, tensor: Tensor, dim: Any, keepdim: bool) -> Tensor:
    """Emits the named reduction of the core, over those of the dimensions that have more than one element."""
    dims = [each for each in _axes(tensor, dim) if tensor.shape[each] > 1]
    shape = [1 if each in dims else size for each, size in enumerate(tensor.shape)]
    kept = emit(name, [tensor, dims, True], shape, tensor.dtype) if dims else copy_of(tensor)
    return _squeezed(kept, tensor, dim, keepdim)


def _summable(tensor: Tensor, dtype: Optional[torch.dtype]) -> Tensor:
    """Returns the tensor in the type in which torch sums it. Integers and booleans become int64."""
    tensor = cast(tensor, dtype or tensor.dtype)
    return tensor if tensor.is_floating_point() else cast(tensor, torch.long)


@rewrite("sum")
def _sum(tensor: Tensor, dim: Any = None, keepdim: bool = False, dtype: Optional[torch.dtype] = None) -> Tensor:
    total = _reduce("sum", _summable(tensor, dtype), dim, keepdim)
    return cast(total, dtype or total.dtype)


@rewrite("mean")
def _mean(tensor: Tensor, dim: Any = None, keepdim: bool = False, dtype: Optional[torch.dtype] = None) -> Tensor:
    dtype = dtype or tensor.dtype
    return cast(_reduce("mean", widened(cast(tensor, dtype)), dim, keepdim), dtype)


def _extreme(name: str, tensor: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Lowers ``amax`` or ``amin``. Ties share the gradient as in torch, whereas PopART would give each all of it."""
    values = tensor.detach() if tensor.is_floating_point() else cast(tensor, torch.long)
    best = cast(_reduce(name, values, dim, True), tensor.dtype)
    if has_gradient(tensor):
        best = best + _shared_by_ties(tensor, (tensor == best) & ~best.isinf(), dim)
    return _squeezed(best, tensor, dim, keepdim)


def _shared_by_ties(tensor: Tensor, is_tied: Tensor, dim: Any) -> Tensor:
    """Returns zeros, reduced along ``dim``, whose gradient the tied elements share evenly."""
    dims = _axes(tensor, dim)
    zero_with_gradient = torch.where(is_tied, tensor - tensor.detach(), 0).sum(dims, True)
    return cast(widened(zero_with_gradient) / is_tied.sum(dims, True).clamp(min=1), tensor.dtype)


def _arg_extreme(name: str, tensor: Tensor, dim: Optional[int] = None, keepdim: bool = False) -> Tensor:
    """Lowers ``argmax`` or ``argmin``."""
    if dim is None or not tensor.dim():
        return _arg_extreme(name, tensor.reshape(-1), 0).reshape([1] * tensor.dim() if keepdim else [])
    dim = axis(tensor, dim)
    shape = [1 if each == dim else size for each, size in enumerate(tensor.shape)]
    wide = tensor if tensor.is_floating_point() else cast(tensor, torch.long)
    return _squeezed(emit(name, [wide, dim, True], shape, torch.long), tensor, dim, keepdim)


def _values_and_indices(tensor: Tensor, dim: int, indices: Tensor, keepdim: bool) -> Tuple[Tensor, Tensor]:
    """Returns the tensor's values at ``indices`` along ``dim``, and the indices."""
    return _squeezed(tensor.gather(dim, indices), tensor, dim, keepdim), _squeezed(indices, tensor, dim, keepdim)


def _max_or_min(name: str, tensor: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _extreme(f"a{name}", tensor)
    if isinstance(dim, Tensor):  # the elementwise overload, which torch turns into `maximum` or `minimum`
        return NotImplemented
    return _values_and_indices(tensor, dim, _arg_extreme(f"arg{name}", tensor, dim, True), keepdim)


for _name in ("max", "min"):
    REWRITES[_name] = partial(_max_or_min, _name)
    REWRITES[f"a{_name}"] = partial(_extreme, f"a{_name}")
    REWRITES[f"arg{_name}"] = partial(_arg_extreme, f"arg{_name}")


@rewrite("topk")
def _topk(tensor: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Tuple[Tensor, Tensor]:
    if not tensor.dim():
        return copy_of(tensor), torch.zeros((), dtype=torch.long)
    dim = axis(tensor, dim)
    shape = [k if each == dim else size for each, size in enumerate(tensor.shape)]
    wide = tensor if tensor.is_floating_point() else cast(tensor, torch.long)
    return _values_and_indices(tensor, dim, emit("top_indices", [wide, k, dim, largest], shape, torch.long), True)


@rewrite("sort")
def _sort(tensor: Tensor, dim: int = -1, descending: bool = False, stable: Optional[bool] = None) -> Any:
    """Sorts floats by ``topk``, unless a stable order is asked for. Integers always get one, as on the CPU.

    For a stable order, each element's rank is the number of those that come before it.
    """
    if not tensor.dim() or (tensor.is_floating_point() and not stable):
        return _topk(tensor, tensor.shape[dim] if tensor.dim() else 1, dim, descending)
    rows = tensor.detach().transpose(dim, -1)
    own, other = rows.unsqueeze(-1), rows.unsqueeze(-2)
    order = torch.arange(rows.shape[-1])
    comes_before = other > own if descending else other < own
    is_earlier_tie = (other == own) & (order < order.unsqueeze(1))
    ranks = (comes_before | is_earlier_tie).sum(-1)
    indices = torch.zeros_like(ranks).scatter(-1, ranks, order.expand_as(ranks))
    return _values_and_indices(tensor, dim, indices.transpose(dim, -1), True)


@rewrite("kthvalue")
def _kthvalue(tensor: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Tuple[Tensor, Tensor]:
    indices = _topk(tensor, k, dim, largest=False)[1]
    return _values_and_indices(tensor, dim, indices.narrow(dim, k - 1, 1) if tensor.dim() else indices, keepdim)


@rewrite("median")
def _median(tensor: Tensor, dim: Optional[int] = None, keepdim: bool = False) -> Any:
    if dim is None:
        middle = _median(tensor.detach().reshape(-1), 0)[0]
        if not has_gradient(tensor):
            return middle
        return middle + _shared_by_ties(tensor, (tensor == middle) & ~middle.isinf(), None).reshape(())
    return _kthvalue(tensor, (_count(tensor, dim) + 1) // 2, dim, keepdim)


@rewrite("nanmedian")
def _median_of_numbers(tensor: Tensor, dim: Optional[int] = None, keepdim: bool = False) -> Any:
    if dim is None or not tensor.dim():
        median, index = _median_of_numbers(tensor.reshape(-1), 0)
        return median if dim is None else (median, index)
    order = _sort(torch.where(tensor.isnan(), math.inf, tensor), dim)[1]
    middle = ((~tensor.isnan()).sum(dim, True) - 1).clamp(min=0) // 2
    return _values_and_indices(tensor, dim, order.gather(dim, middle), keepdim)


@rewrite("histc")
def _histogram(tensor: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    values = tensor.detach().reshape(-1)
    if low == high:
        spread = (values.min() == values.max()).to(tensor.dtype)
        low, high = values.min() - spread, values.max() + spread
    bin_numbers = ((values - low) * bins / (high - low)).clamp(0, bins - 1).long()
    is_counted = (values >= low) & (values <= high)
    return torch.zeros(bins, dtype=tensor.dtype).scatter_add(0, bin_numbers, is_counted.to(tensor.dtype))


@rewrite("any")
def _any(tensor: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    found = tensor != 0 if dim == [] else _sum(tensor != 0, dim, keepdim) > 0
    return cast(found, torch.uint8 if tensor.dtype == torch.uint8 else torch.bool)


@rewrite("all")
def _all(tensor: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return cast(~_any(tensor == 0, dim, keepdim), torch.uint8 if tensor.dtype == torch.uint8 else torch.bool)


def _root(tensor: Tensor, power: float = 2) -> Tensor:
    """Returns the root of the given power, with the gradient zero at zero, as torch's norms have it."""
    safe = torch.where(tensor == 0, 1, tensor) if has_gradient(tensor) else tensor
    root = safe.sqrt() if power == 2 else safe.pow(1 / power)
    return root if safe is tensor else torch.where(tensor == 0, 0, root)


def _variance(tensor: Tensor, *args: Any, correction: Any = None, keepdim: bool = False) -> Any:
    if len(args) > 1 or (args and isinstance(args[0], bool)):  # the overloads with `unbiased`
        return NotImplemented
    dim = args[0] if args else None
    wide = cast(tensor, torch.float)
    deviations = wide - _mean(wide, dim, True)
    freedom = max(_count(tensor, dim) - (1 if correction is None else correction), 0)
    return _sum(deviations * deviations, dim, keepdim) / freedom


def _var_or_std(tensor: Tensor, *args: Any, takes_root: bool, with_mean: bool, **settings: Any) -> Any:
    spread = _variance(tensor, *args, **settings)
    if spread is NotImplemented:
        return spread
    spread = cast(_root(spread) if takes_root else spread, tensor.dtype)
    if not with_mean:
        return spread
    dim = args[0] if args else None
    return spread, _mean(tensor, dim, settings.get("keepdim", False))


REWRITES.update(
    std=partial(_var_or_std, takes_root=True, with_mean=False),
    std_mean=partial(_var_or_std, takes_root=True, with_mean=True),
    var=partial(_var_or_std, takes_root=False, with_mean=False),
    var_mean=partial(_var_or_std, takes_root=False, with_mean=True),
)


@rewrite("linalg_vector_norm norm")
def _norm(tensor: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    order, dtype = 2 if order is None else order, dtype or real(tensor).dtype
    tensor = cast(tensor, torch.float if dtype == torch.half else dtype)
    if order == 0:
        norm = _sum(real(tensor != 0), dim, keepdim)
    elif math.isinf(order):
        norm = _extreme("amax" if order > 0 else "amin", tensor.abs(), dim, keepdim)
    elif order == 2:
        norm = _root(_sum(tensor * tensor, dim, keepdim))
    else:
        powers = torch.where(
            tensor == 0, 0 if order > 0 else math.inf, torch.where(tensor == 0, 1, tensor).abs().pow(order)
        )
        norm = _root(_sum(powers, dim, keepdim), order)
    return cast(norm, dtype)


@rewrite("logsumexp")
def _logsumexp(tensor: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    shift = _extreme("amax", real(tensor).detach(), dim, True)
    shift = torch.where(shift.isinf(), 0, shift)
    logarithm = cast(_sum(widened((tensor - shift).exp()), dim, True).log(), shift.dtype)
    return _squeezed(logarithm + shift, tensor, dim, keepdim)


@rewrite("cumsum")
def _cumsum(tensor: Tensor, dim: int, dtype: Optional[torch.dtype] = None) -> Tensor:
    """Sums floats in float32, since PopART multiplies them by a triangle of that type. Integers are scanned."""
    tensor = _summable(tensor, dtype)
    if tensor.is_floating_point() and tensor.dim():
        wide = widened(tensor)
        return cast(emit("cumsum", [wide, axis(tensor, dim)], wide.shape, wide.dtype), tensor.dtype)
    return cast(_scan(torch.add, tensor, dim), dtype or tensor.dtype)


def _scan(combine: Callable, tensor: Tensor, dim: int) -> Tensor:
    """Returns the running result of ``combine`` along ``dim``, in rounds that each reach twice as far."""
    size = _count(tensor, dim)
    reach = 1
    while reach < size:
        later = combine(tensor.narrow(dim, 0, size - reach), tensor.narrow(dim, reach, size - reach))
        tensor = torch.cat([tensor.narrow(dim, 0, reach), later], dim)
        reach *= 2
    return copy_of(tensor)


def _running_best(combine: Callable, tensor: Tensor, dim: int) -> Tuple[Tensor, Tensor]:
    """Lowers ``cummax`` or ``cummin``. Each index is that of the latest element which equals the best so far."""
    if not tensor.dim():
        return _topk(tensor, 1)
    order = torch.arange(tensor.shape[dim]).view(
        [-1 if each == axis(tensor, dim) else 1 for each in range(tensor.dim())]
    )
    is_record = tensor == _scan(combine, tensor.detach(), dim)
    return _values_and_indices(tensor, dim, _scan(torch.maximum, torch.where(is_record, order, 0), dim), True)


@rewrite("prod")
def _prod(tensor: Tensor, dim: Optional[int] = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """Multiplies one half by the other until one element is left, which gives the right gradient at zeros too."""
    if dim is None or not tensor.dim():
        return _prod(tensor.reshape(-1), 0, dtype=dtype)
    product = _summable(tensor, dtype)
    while product.shape[dim] > 1:
        half = product.shape[dim] // 2
        first, second, odd = product.split([half, half, product.shape[dim] - 2 * half], dim)
        product = torch.cat([first * second, odd], dim)
    return _squeezed(copy_of(product), tensor, dim, keepdim)


REWRITES.update(
    aminmax=lambda tensor, dim=None, keepdim=False: tuple(
        _extreme(name, tensor, dim, keepdim) for name in ("amin", "amax")
    ),
    count_nonzero=lambda tensor, dim=None: _sum(tensor != 0, dim),
    cummax=partial(_running_best, torch.maximum),
    cummin=partial(_running_best, torch.minimum),
    cumprod=lambda tensor, dim, dtype=None: _scan(torch.mul, _summable(tensor, dtype), dim),
    dist=lambda first, second, p=2: _norm(first - second, p),
    logcumsumexp=partial(_scan, torch.logaddexp),
    nansum=lambda tensor, *args, **kwargs: _sum(
        torch.where(tensor.isnan(), 0, tensor).to(tensor.dtype), *args, **kwargs
    ),
    trace=lambda tensor: tensor.diagonal().sum(),
)


@rewrite("renorm")
def _renorm(tensor: Tensor, order: float, dim: int, largest: float) -> Tensor:
    others = [each for each in range(tensor.dim()) if each != dim % tensor.dim()]
    norms = torch.linalg.vector_norm(tensor, order, others, keepdim=True)
    return tensor * torch.where(norms > largest, largest / (norms + 1e-7), 1)

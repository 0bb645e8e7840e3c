"""Along dimensions. Indices come from the detached operand, and values by gathering: PopART cannot differentiate an
operator if one of its outputs has no gradient."""

import math
from functools import partial
from typing import Any, Callable, List, Optional, Tuple

import torch
from torch import Tensor

from .builder import REWRITES, emit, has_gradient, rewrite
from .pointwise import cast, copy_of, real, widened


def axis(tensor: Tensor, dim: int) -> int:
    return dim % max(tensor.dim(), 1)


def _axes(tensor: Tensor, dim: Any) -> List[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(tensor.dim())
    return sorted(axis(tensor, each) for each in dims) if tensor.dim() else []


def _count(tensor: Tensor, dim: Any) -> int:
    return torch.Size([tensor.shape[each] for each in _axes(tensor, dim)]).numel()


def _squeezed(kept: Tensor, tensor: Tensor, dim: Any, keepdim: bool) -> Tensor:
    dims = _axes(tensor, dim)
    return kept if keepdim else kept.reshape([size for each, size in enumerate(kept.shape) if each not in dims])


def _reduce(name: str, tensor: Tensor, dim: Any, keepdim: bool) -> Tensor:
    dims = [each for each in _axes(tensor, dim) if tensor.shape[each] > 1]
    shape = [1 if each in dims else size for each, size in enumerate(tensor.shape)]
    kept = emit(name, [tensor, dims, True], shape, tensor.dtype) if dims else copy_of(tensor)
    return _squeezed(kept, tensor, dim, keepdim)


def _summable(tensor: Tensor, dtype: Optional[torch.dtype]) -> Tensor:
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
    """torch shares the gradient among ties, and PopART gives each all of it."""
    best = cast(
        _reduce(name, tensor.detach() if tensor.is_floating_point() else cast(tensor, torch.long), dim, True),
        tensor.dtype,
    )
    if has_gradient(tensor):
        is_best = (tensor == best) & ~best.isinf()
        dims = _axes(tensor, dim)
        nothing = torch.where(is_best, tensor - tensor.detach(), 0).sum(dims, True)
        best = best + cast(widened(nothing) / is_best.sum(dims, True).clamp(min=1), tensor.dtype)
    return _squeezed(best, tensor, dim, keepdim)


def _position(name: str, tensor: Tensor, dim: Optional[int] = None, keepdim: bool = False) -> Tensor:
    if dim is None or not tensor.dim():
        return _position(name, tensor.reshape(-1), 0).reshape([1] * tensor.dim() * keepdim)
    dim = axis(tensor, dim)
    shape = [1 if each == dim else size for each, size in enumerate(tensor.shape)]
    wide = tensor if tensor.is_floating_point() else cast(tensor, torch.long)
    return _squeezed(emit(name, [wide, dim, True], shape, torch.long), tensor, dim, keepdim)


def _at(tensor: Tensor, dim: int, indices: Tensor, keepdim: bool) -> Tuple[Tensor, Tensor]:
    return _squeezed(tensor.gather(dim, indices), tensor, dim, keepdim), _squeezed(indices, tensor, dim, keepdim)


def _best(name: str, tensor: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _extreme(f"a{name}", tensor)
    return (
        NotImplemented
        if isinstance(dim, Tensor)
        else _at(tensor, dim, _position(f"arg{name}", tensor, dim, True), keepdim)
    )


for _name in ("max", "min"):
    REWRITES[_name] = partial(_best, _name)
    REWRITES[f"a{_name}"] = partial(_extreme, f"a{_name}")
    REWRITES[f"arg{_name}"] = partial(_position, f"arg{_name}")


@rewrite("topk")
def _topk(tensor: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Tuple[Tensor, Tensor]:
    if not tensor.dim():
        return copy_of(tensor), torch.zeros((), dtype=torch.long)
    dim = axis(tensor, dim)
    shape = [k if each == dim else size for each, size in enumerate(tensor.shape)]
    wide = tensor if tensor.is_floating_point() else cast(tensor, torch.long)
    return _at(tensor, dim, emit("top_indices", [wide, k, dim, largest], shape, torch.long), True)


@rewrite("sort")
def _sort(tensor: Tensor, dim: int = -1, descending: bool = False, stable: Optional[bool] = None) -> Any:
    """On the CPU every sort is stable. Each element's rank is the number of those that come before it."""
    if not tensor.dim() or (tensor.is_floating_point() and not stable):
        return _topk(tensor, tensor.shape[dim] if tensor.dim() else 1, dim, descending)
    rows = tensor.detach().transpose(dim, -1)
    own, other, order = rows.unsqueeze(-1), rows.unsqueeze(-2), torch.arange(rows.shape[-1])
    ranks = ((other > own if descending else other < own) | ((other == own) & (order < order.unsqueeze(1)))).sum(-1)
    indices = torch.zeros_like(ranks).scatter(-1, ranks, order.expand_as(ranks))
    return _at(tensor, dim, indices.transpose(dim, -1), True)


@rewrite("kthvalue")
def _kthvalue(tensor: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Tuple[Tensor, Tensor]:
    indices = _topk(tensor, k, dim, largest=False)[1]
    return _at(tensor, dim, indices.narrow(dim, k - 1, 1) if tensor.dim() else indices, keepdim)


@rewrite("median")
def _median(tensor: Tensor, dim: Optional[int] = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(tensor.reshape(-1), 0)[0]
    return _kthvalue(tensor, (_count(tensor, dim) + 1) // 2, dim, keepdim)


@rewrite("nanmedian")
def _median_of_numbers(tensor: Tensor, dim: Optional[int] = None, keepdim: bool = False) -> Any:
    if dim is None or not tensor.dim():
        median, index = _median_of_numbers(tensor.reshape(-1), 0)
        return median if dim is None else (median, index)
    order = _sort(torch.where(tensor.isnan(), math.inf, tensor), dim)[1]
    middle = ((~tensor.isnan()).sum(dim, True) - 1).clamp(min=0) // 2
    return _at(tensor, dim, order.gather(dim, middle), keepdim)


@rewrite("histc")
def _histogram(tensor: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    values = tensor.detach().reshape(-1)
    if low == high:
        spread = (values.min() == values.max()).to(tensor.dtype)
        low, high = values.min() - spread, values.max() + spread
    places = ((values - low) * bins / (high - low)).clamp(0, bins - 1).long()
    return torch.zeros(bins, dtype=tensor.dtype).scatter_add(
        0, places, ((values >= low) & (values <= high)).to(tensor.dtype)
    )


@rewrite("any")
def _any(tensor: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    found = tensor != 0 if dim == [] else _sum(tensor != 0, dim, keepdim) > 0
    return cast(found, torch.uint8 if tensor.dtype == torch.uint8 else torch.bool)


@rewrite("all")
def _all(tensor: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return cast(~_any(tensor == 0, dim, keepdim), torch.uint8 if tensor.dtype == torch.uint8 else torch.bool)


def _root(tensor: Tensor, power: float = 2) -> Tensor:
    """At zero, torch gives a norm the gradient zero."""
    safe = torch.where(tensor == 0, 1, tensor) if has_gradient(tensor) else tensor
    root = safe.sqrt() if power == 2 else safe.pow(1 / power)
    return root if safe is tensor else torch.where(tensor == 0, 0, root)


def _variance(tensor: Tensor, *args: Any, correction: Any = None, keepdim: bool = False) -> Any:
    if len(args) > 1 or (args and isinstance(args[0], bool)):  # the overloads with `unbiased`
        return NotImplemented
    dim, wide = args[0] if args else None, cast(tensor, torch.float)
    deviations = wide - _mean(wide, dim, True)
    freedom = max(_count(tensor, dim) - (1 if correction is None else correction), 0)
    return _sum(deviations * deviations, dim, keepdim) / freedom


def _spread(takes_root: bool, with_mean: bool, tensor: Tensor, *args: Any, **settings: Any) -> Any:
    spread = _variance(tensor, *args, **settings)
    if spread is NotImplemented:
        return spread
    spread = cast(_root(spread) if takes_root else spread, tensor.dtype)
    return (spread, _mean(tensor, args[0] if args else None, settings.get("keepdim", False))) if with_mean else spread


REWRITES.update(
    {
        f"{name}{'_mean' * mean}": partial(_spread, name == "std", mean)
        for name in ("std", "var")
        for mean in (False, True)
    }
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
    """PopART multiplies by a triangle, which is float32."""
    tensor = _summable(tensor, dtype)
    if tensor.is_floating_point() and tensor.dim():
        wide = widened(tensor)
        return cast(emit("cumsum", [wide, axis(tensor, dim)], wide.shape, wide.dtype), tensor.dtype)
    return cast(_scan(torch.add, tensor, dim), dtype or tensor.dtype)


def _scan(combine: Callable, tensor: Tensor, dim: int) -> Tensor:
    size, reach = _count(tensor, dim), 1
    while reach < size:
        later = combine(tensor.narrow(dim, 0, size - reach), tensor.narrow(dim, reach, size - reach))
        tensor, reach = torch.cat([tensor.narrow(dim, 0, reach), later], dim), 2 * reach
    return copy_of(tensor)


def _running_best(combine: Callable, tensor: Tensor, dim: int) -> Tuple[Tensor, Tensor]:
    if not tensor.dim():
        return _topk(tensor, 1)
    order = torch.arange(tensor.shape[dim]).view(
        [-1 if each == axis(tensor, dim) else 1 for each in range(tensor.dim())]
    )
    is_record = tensor == _scan(combine, tensor.detach(), dim)
    return _at(tensor, dim, _scan(torch.maximum, torch.where(is_record, order, 0), dim), True)


@rewrite("prod")
def _prod(tensor: Tensor, dim: Optional[int] = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """In halves, which has the right gradient at zeros too."""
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

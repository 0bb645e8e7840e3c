"""Rewrites the operators that join, pick and scatter.

PopTorch broadcasts no index, wraps no negative one, and never accumulates in ``index_put``.
"""

import math
from functools import partial, reduce
from typing import Any, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ..base.calls import tensors_in
from .builder import REWRITES, current, emit, has_gradient, is_constant, rewrite
from .pointwise import as_tensor, broadcast, cast, copy_of
from .reductions import axis
from .terms import Unsupported


def _movable(tensor: Tensor) -> Tensor:
    """Returns the tensor in a type that the device can pad, select and scatter. Narrow integers are widened."""
    return tensor if tensor.is_floating_point() or tensor.dtype == torch.int else cast(tensor, torch.long)


def along(vector: Tensor, dim: int, like: Tensor) -> Tensor:
    """Reshapes a vector so that it broadcasts along the dimension ``dim`` of ``like``."""
    return vector.reshape([-1 if each == axis(like, dim) else 1 for each in range(like.dim())])


@rewrite("cat")
def _cat(tensors: List[Tensor], dim: int = 0) -> Tensor:
    dtype = reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    parts = [cast(tensor, dtype) for tensor in tensors if tensor.numel()]
    builder = current()
    return builder.tensor(builder.terms.cat(list(map(builder.term, parts)), axis(parts[0], dim)))


@rewrite("stack")
def _stack(tensors: List[Tensor], dim: int = 0) -> Tensor:
    return _cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@rewrite("flip")
def _flip(tensor: Tensor, dims: List[int]) -> Tensor:
    dims = [axis(tensor, dim) for dim in dims if tensor.dim() and tensor.shape[dim] > 1]
    return emit("flip", [tensor, dims], tensor.shape, tensor.dtype) if dims else copy_of(tensor)


@rewrite("roll")
def _roll(tensor: Tensor, shifts: List[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(tensor.reshape(-1), shifts, [0]).reshape(tensor.shape)
    for shift, dim in zip(shifts, dims):
        shift %= tensor.shape[dim]
        tensor = _cat(list(tensor.split([tensor.shape[dim] - shift, shift], dim))[::-1], dim)
    return tensor


@rewrite("repeat")
def _repeat(tensor: Tensor, repeats: List[int]) -> Tensor:
    shape = [*[1] * (len(repeats) - tensor.dim()), *tensor.shape]
    # Each dimension gets a new one before it, which is expanded and then merged with it.
    spread = tensor.reshape([each for size in shape for each in (1, size)])
    spread = spread.expand([each for pair in zip(repeats, shape) for each in pair])
    return copy_of(spread.reshape([count * size for count, size in zip(repeats, shape)]))


@rewrite("constant_pad_nd")
def _pad(tensor: Tensor, widths: List[int], value: Any = 0) -> Tensor:
    # A negative width crops.
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2]), start=1):
        start = max(-before, 0)
        tensor = tensor.narrow(-back, start, tensor.shape[-back] - start - max(-after, 0))
    widths = [max(width, 0) for width in widths]
    shape = list(tensor.shape)
    for position, width in enumerate(widths):
        shape[-1 - position // 2] += width
    if not tensor.numel():
        return torch.full(shape, value, dtype=tensor.dtype)
    if not any(widths):
        return copy_of(tensor)
    wide = _movable(tensor)
    fill = float(value) if wide.is_floating_point() else int(value)
    return cast(emit("pad", [wide, widths, fill], shape, wide.dtype), tensor.dtype)


def _triangle(name: str, tensor: Tensor, diagonal: int = 0) -> Tensor:
    mask = getattr(torch.ones(tensor.shape[-2:], dtype=torch.bool), name)(diagonal)
    return torch.where(mask, tensor, as_tensor(0, tensor.dtype))


def _copy_of_view(view: str, *args: Any) -> Tensor:
    return copy_of(getattr(torch.ops.aten, view)(*args))


def _into_view(view: str, tensor: Tensor, source: Tensor, *args: Any) -> Tensor:
    """Returns a copy of the tensor in which the named view holds ``source``."""
    tensor = copy_of(tensor)
    getattr(torch.ops.aten, view)(tensor, *args).copy_(source)
    return tensor


REWRITES.update(
    tril=partial(_triangle, "tril"),
    triu=partial(_triangle, "triu"),
    **{f"{view}_scatter": partial(_into_view, view) for view in ("diagonal", "select", "slice")},
    **{f"{view}_copy": partial(_copy_of_view, view) for view in ("diagonal", "narrow", "unfold")},
)


@rewrite("index_select")
def _index_select(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    if not tensor.dim():
        return copy_of(tensor)
    dim, wide = axis(tensor, dim), _movable(tensor)
    shape = [index.numel() if each == dim else size for each, size in enumerate(tensor.shape)]
    return cast(emit("index_select", [wide, dim, index.reshape(-1)], shape, wide.dtype), tensor.dtype)


@rewrite("embedding")
def _embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Tensor:
    rows = _index_select(weight, 0, indices).reshape(*indices.shape, *weight.shape[1:])
    if by_frequency and has_gradient(weight):
        # This keeps the values, and divides each row's gradient by how often its index occurs.
        counts = (indices.reshape(-1, 1) == indices.reshape(-1)).sum(1).reshape(*indices.shape, 1)
        rows = rows.detach() + (rows - rows.detach()) / counts
    return torch.where((indices == padding_idx).unsqueeze(-1), rows.detach(), rows) if padding_idx >= 0 else rows


@rewrite("embedding_bag")
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    sample_weights: Optional[Tensor] = None,
    has_last_offset: bool = False,
    padding_idx: Optional[int] = None,
) -> Tuple[Tensor, ...]:
    rows = _embedding(weight, indices, by_frequency=by_frequency)
    rows = rows if sample_weights is None else rows * sample_weights.unsqueeze(1)
    count = len(offsets) - has_last_offset
    bags = (torch.arange(len(indices)).unsqueeze(1) >= offsets[1:]).sum(1)
    if padding_idx is not None:
        bags = torch.where(indices == padding_idx % len(weight), count, bags)  # one more bag takes what is left out
    empty = torch.zeros(count + 1, weight.shape[1], dtype=weight.dtype)
    bagged = _scatter_reduce(empty, 0, bags.unsqueeze(1).expand_as(rows), rows, ("sum", "mean", "amax")[mode], False)
    unused = torch.empty(0)  # the other results serve only torch's own backward pass
    return bagged[:count], unused, unused, unused


def _cropped(tensor: Tensor, index: Tensor, free: Optional[int]) -> Tensor:
    """Crops the tensor to the shape of ``index``, in all dimensions but ``free``."""
    return tensor[tuple(slice(None if dim == free else size) for dim, size in enumerate(index.shape))]


@rewrite("gather")
def _gather(tensor: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if not (tensor.dim() and index.dim()):
        return _gather(tensor.reshape(-1), 0, index.reshape(-1)).reshape(index.shape)
    # PopTorch joins its own gathers into one, also if their shapes differ. So this selects from the flat tensor.
    dim = axis(tensor, dim)
    strides = [math.prod(tensor.shape[each + 1 :]) for each in range(tensor.dim())]
    starts = torch.tensor(0)
    for other, size in enumerate(index.shape):
        if other != dim:
            starts = starts + along(torch.arange(size), other, index) * strides[other]
    positions = (index if strides[dim] == 1 else index * strides[dim]) + starts
    return _index_select(tensor.reshape(-1), 0, positions).reshape(index.shape)


def _scattered(name: str, tensor: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    """Emits the named scatter of the core. That needs shapes which match the index, so both operands are cropped."""
    if not index.numel():
        return copy_of(tensor)
    source = as_tensor(source, tensor.dtype)
    if not (tensor.dim() and index.dim()):
        return _scattered(name, tensor.reshape(-1), 0, index.reshape(-1), source.reshape(-1)).reshape(tensor.shape)
    source = _cropped(source, index, None) if source.dim() else source.expand(index.shape)
    dim = axis(tensor, dim)
    result = copy_of(tensor)
    part = _cropped(result, index, dim)
    part.copy_(emit(name, [_movable(part), dim, index, _movable(source)], part.shape, _movable(part).dtype))
    return result


@rewrite("scatter")
def _scatter(tensor: Tensor, dim: int, index: Tensor, source: Any, reduce: Optional[str] = None) -> Tensor:
    if reduce == "multiply":
        raise Unsupported("An IPU cannot scatter a product. Scatter the sum of the logarithms.")
    return _scattered("scatter_add" if reduce else "scatter", tensor, dim, index, source)


@rewrite("scatter_reduce")
def _scatter_reduce(
    tensor: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if reduce == "prod":
        return _scatter(tensor, dim, index, source, "multiply")
    if reduce == "amin":
        return -_scatter_reduce(-tensor, dim, index, -source, "amax", include_self)
    add = partial(_scattered, "scatter_add", dim=dim, index=index)
    source = _cropped(source, index, None) if source.dim() else source
    counts = add(torch.zeros_like(tensor), source=1)
    own_value_counts = torch.ones_like(tensor, dtype=torch.bool) if include_self else counts == 0
    if reduce != "amax":
        total = add(torch.where(own_value_counts, tensor, 0).to(tensor.dtype), source=source)
        rounding = None if tensor.is_floating_point() else "floor"
        return total if reduce == "sum" else total.div(counts + own_value_counts, rounding_mode=rounding)
    lowest = -math.inf if tensor.is_floating_point() else 1 - 2**31
    best = _scattered(
        "scatter_max", torch.where(own_value_counts, tensor.detach(), lowest), dim, index, source.detach()
    )
    if not has_gradient(tensor, source):
        return best
    # The gradient is shared among all elements that tie for the maximum.
    own_value_counts = own_value_counts & (tensor == best) & ~best.isinf()
    is_best = source == best.gather(dim, index)
    ties = add(own_value_counts.to(tensor.dtype), source=is_best).clamp(min=1)
    share = add(torch.where(own_value_counts, tensor, 0), source=torch.where(is_best, source, 0)) / ties
    return best + (share - share.detach())


def _element_index(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    """Expands an index of whole slices along ``dim`` to the index of elements that ``scatter`` takes."""
    shape = [index.numel() if each == axis(tensor, dim) else size for each, size in enumerate(tensor.shape)]
    return along(index, dim, tensor).expand(shape) if tensor.dim() else index


def _index_fill(tensor: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    if not tensor.dim():
        return as_tensor(value, tensor.dtype)
    is_named = (_wrapped(index, tensor.shape[dim]).reshape(-1, 1) == torch.arange(tensor.shape[dim])).any(0)
    return tensor.masked_fill(along(is_named, dim, tensor), value)


REWRITES.update(
    scatter_add=partial(_scattered, "scatter_add"),
    index_add=lambda tensor, dim, index, source, alpha=1: _scattered(
        "scatter_add", tensor, dim, _element_index(tensor, dim, index), source if alpha == 1 else source * alpha
    ),
    index_copy=lambda tensor, dim, index, source: _scatter(tensor, dim, _element_index(tensor, dim, index), source),
    index_fill=_index_fill,
    index_reduce=lambda tensor, dim, index, *args, **kwargs: _scatter_reduce(
        tensor, dim, _element_index(tensor, dim, index), *args, **kwargs
    ),
    take=lambda tensor, index: tensor.reshape(-1)[index],
    put=lambda tensor, index, source, accumulate=False: _index_put(
        tensor.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate
    ).reshape(tensor.shape),
)


def _wrapped(index: Tensor, size: int) -> Tensor:
    """Returns the index with its negative entries counted from the front."""
    return torch.where(index < 0, index + size, index)


class _Selection:
    """The index tensors of ``tensor[indices]``, merged into one index of rows.

    The indexed dimensions are moved to the front and flattened, so one ``index_select`` or scatter does the work.
    """

    def __init__(self, tensor: Tensor, given: List[Optional[Tensor]]) -> None:
        indices: List[Optional[Tensor]] = []
        for index in given:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                indices.append(index)
            elif is_constant(index):
                indices.extend(index.nonzero(as_tuple=True))
            else:
                raise Unsupported("The shape of a masked tensor depends on the data. Use `torch.where`.")
        dims = [dim for dim, index in enumerate(indices) if index is not None]
        #: The permutation that puts the indexed dimensions first, and the tensor after it.
        self.order = [*dims, *(dim for dim in range(tensor.dim()) if dim not in dims)]
        self.moved = tensor.permute(self.order)
        #: The shape of one row, which has the dimensions that are not indexed.
        self.rest = self.moved.shape[len(dims) :]
        self.rows = self.moved.reshape(self.moved.shape[: len(dims)].numel(), *self.rest)
        #: The number of each selected row, in the shape to which the index tensors broadcast.
        self.index = torch.zeros((), dtype=torch.long)
        for dim, index in zip(dims, tensors_in(indices)):
            self.index = self.index * tensor.shape[dim] + _wrapped(cast(index, torch.long), tensor.shape[dim])
        are_adjacent = dims[-1] - dims[0] == len(dims) - 1
        first = dims[0] if are_adjacent else 0
        #: Where the dimensions of the index are among the selected rows, and where torch puts them in its result.
        self.index_dims = list(range(self.index.dim()))
        self.result_dims = [first + dim for dim in self.index_dims]


@rewrite("index _unsafe_index")
def _index(tensor: Tensor, indices: List[Optional[Tensor]]) -> Tensor:
    selection = _Selection(tensor, indices)
    rows = _index_select(selection.rows, 0, selection.index).reshape((*selection.index.shape, *selection.rest))
    return rows.movedim(selection.index_dims, selection.result_dims)


@rewrite("index_put _unsafe_index_put")
def _index_put(tensor: Tensor, indices: List[Optional[Tensor]], values: Tensor, accumulate: bool = False) -> Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype == torch.bool and values.numel() == 1:
        # One value under a mask is a `where`, whose shape does not depend on the mask's values.
        mask = mask.reshape(*mask.shape, *[1] * (tensor.dim() - mask.dim()))
        values = values.reshape(())
        return torch.where(mask, tensor + values if accumulate else cast(values, tensor.dtype), tensor)
    selection = _Selection(tensor, indices)
    selected = torch.empty((*selection.index.shape, *selection.rest))
    shape = selected.movedim(selection.index_dims, selection.result_dims).shape
    values = values.reshape(values.shape[max(values.dim() - len(shape), 0) :]).expand(shape)
    values = values.movedim(selection.result_dims, selection.index_dims)
    values = values.reshape(selection.index.numel(), *selection.rest)
    index = _element_index(selection.rows, 0, selection.index.reshape(-1))
    rows = _scattered("scatter_add" if accumulate else "scatter", selection.rows, 0, index, values)
    return rows.reshape(selection.moved.shape).movedim(list(range(tensor.dim())), selection.order)


@rewrite("_index_put_impl_")
def _index_put_in_place(tensor: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *_: Any) -> Tensor:
    return tensor.copy_(_index_put(tensor, indices, values, accumulate))


@rewrite("masked_scatter")
def _masked_scatter(tensor: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = mask.expand(broadcast(tensor, mask))
    index = (mask.reshape(-1).cumsum(0) - 1).clamp(0, source.numel() - 1)
    return torch.where(mask, source.reshape(-1)[index].reshape(mask.shape), tensor)


@rewrite("searchsorted")
def _searchsorted(
    edges: Tensor, values: Any, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Tensor:
    values = (values if isinstance(values, Tensor) else torch.tensor(values)).unsqueeze(-1)
    edges = edges if edges.dim() == 1 else edges.unsqueeze(-2)
    comes_before = edges <= values if right or side == "right" else edges < values
    return comes_before.sum(-1).to(torch.int if out_int32 else torch.long)


@rewrite("bucketize")
def _bucketize(values: Any, edges: Tensor, **settings: Any) -> Tensor:
    return _searchsorted(edges, values, **settings)


@rewrite("isin")
def _is_in(elements: Any, members: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    elements, members = (each if isinstance(each, Tensor) else torch.tensor(each) for each in (elements, members))
    found = (elements.unsqueeze(-1) == members.reshape(-1)).any(-1)
    return ~found if invert else found


@rewrite("block_diag")
def _block_diagonal(tensors: List[Tensor]) -> Tensor:
    blocks = [torch.atleast_2d(each) for each in tensors]
    widths = [block.shape[1] for block in blocks]
    margins = [(sum(widths[:at]), sum(widths[at + 1 :])) for at in range(len(blocks))]
    return torch.cat([torch.constant_pad_nd(block, margin) for block, margin in zip(blocks, margins)])

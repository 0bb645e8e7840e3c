"""Pooling, resizing and padding. What is linear in each dimension becomes a constant matrix, which torch works out."""

import itertools
import math
from functools import partial
from typing import Any, Callable, List, Optional, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .builder import REWRITES, current, emit, rewrite
from .indexing import along
from .terms import Unsupported

aten = torch.ops.aten


def _for_each(setting: Any, dims: int) -> List[int]:
    setting = [setting] if isinstance(setting, int) else list(setting)
    return setting * (dims // len(setting))


def _mixed(tensor: Tensor, dim: int, matrix: Tensor) -> Tensor:
    """``matrix`` has a row for each element along ``dim``, and a column for each of the result."""
    size, count = matrix.shape
    if size == 1:
        return tensor.expand([count if each == dim else size for each, size in enumerate(tensor.shape)])
    if bool(((matrix == 0) | (matrix == 1)).all()):
        sources = matrix.argmax(0)
        if count % size == 0 and torch.equal(sources, torch.arange(count) // (count // size)):
            return torch.stack([tensor] * (count // size), dim + 1).flatten(dim, dim + 1)
        return tensor.index_select(dim, sources)
    if size % count == 0 and torch.equal(
        matrix, torch.eye(count).repeat_interleave(size // count, 0) / (size // count)
    ):
        return tensor.unflatten(dim, (count, -1)).mean(dim + 1)
    return (tensor.transpose(dim, -1) @ matrix.to(tensor.dtype)).transpose(dim, -1)


def _separably(tensor: Tensor, dims: int, apply: Callable[[Tensor, int], Tensor]) -> Tensor:
    """``apply`` does to an example what is asked for along one of the last ``dims`` dimensions."""
    for position in range(dims):
        dim = tensor.dim() - dims + position
        size = tensor.shape[dim]
        # The other dimensions have two elements, since torch treats a single one in its own way.
        example = torch.eye(size).reshape(size, 1, *(size if each == position else 1 for each in range(dims)))
        example = example.expand(size, 1, *(size if each == position else 2 for each in range(dims))).contiguous()
        tensor = _mixed(tensor, dim, apply(example, position).movedim(2 + position, 1).flatten(2)[:, :, 0])
    return tensor


def _only(settings: Sequence[Any], position: int, others: Any) -> List[Any]:
    return [setting if each == position else others for each, setting in enumerate(settings)]


def _resize(name: str, tensor: Tensor, size: Optional[List[int]], *settings: Any) -> Any:
    if size is None:  # this overload works out the size from the scales, and calls the other
        return NotImplemented
    flags = [each for each in settings if isinstance(each, bool)]
    scales = [*settings[len(flags) :], *[None] * len(size)][: len(size)]
    resize = getattr(aten, name).default
    return _separably(
        tensor, len(size), lambda example, at: resize(example, _only(size, at, 2), *flags, *_only(scales, at, None))
    )


for _name in [
    "_upsample_bicubic2d_aa",
    "_upsample_bilinear2d_aa",
    "_upsample_nearest_exact1d",
    "_upsample_nearest_exact2d",
    "_upsample_nearest_exact3d",
    "upsample_bicubic2d",
    "upsample_bilinear2d",
    "upsample_linear1d",
    "upsample_nearest1d",
    "upsample_nearest2d",
    "upsample_nearest3d",
    "upsample_trilinear3d",
]:
    REWRITES[_name] = partial(_resize, _name)


@rewrite("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_avg_pool(tensor: Tensor, size: List[int]) -> Tensor:
    pool = getattr(F, f"adaptive_avg_pool{len(size)}d")
    return _separably(tensor, len(size), lambda example, at: pool(example, _only(size, at, 2)))


def _pad(mode: str, tensor: Tensor, widths: List[int]) -> Tensor:
    for back, pair in enumerate(zip(widths[::2], widths[1::2]), start=1):
        sources = F.pad(torch.arange(float(tensor.shape[-back])).view(1, 1, -1), pair, mode).view(-1).long()
        tensor = tensor.index_select(-back, sources)
    return tensor


for _dims in (1, 2, 3):
    REWRITES[f"reflection_pad{_dims}d"] = partial(_pad, "reflect")
    REWRITES[f"replication_pad{_dims}d"] = partial(_pad, "replicate")


class _Windows:
    """Where a kernel lies on the last dimensions of a tensor."""

    def __init__(self, shape: Sequence[int], kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> None:
        dims = len(shape)
        self.kernel, self.padding, self.dilation = (_for_each(each, dims) for each in (kernel, padding, dilation))
        self.stride = _for_each(stride or kernel, dims)
        self.counts: List[int] = []
        self.widths: List[int] = []  #: as `F.pad` takes them
        for size, length, step, pad, gap in zip(shape, self.kernel, self.stride, self.padding, self.dilation):
            reach = gap * (length - 1) + 1
            count = (size + 2 * pad - reach + (step - 1) * ceil) // step + 1
            count -= ceil and (count - 1) * step >= size + pad
            self.counts.append(count)
            self.widths = [pad, max((count - 1) * step + reach - size - pad, 0), *self.widths]

    def slices(self) -> List[Tuple[Any, ...]]:
        """For each place in the kernel, what it meets of the padded tensor."""
        places = itertools.product(*(range(0, length * gap, gap) for length, gap in zip(self.kernel, self.dilation)))
        return [
            (
                ...,
                *(
                    slice(start, start + (count - 1) * step + 1, step)
                    for start, count, step in zip(place, self.counts, self.stride)
                ),
            )
            for place in places
        ]

    def stacked(self, tensor: Tensor, fill: float, dim: int) -> Tensor:
        padded = F.pad(tensor, self.widths, value=fill)
        return torch.stack([padded[each] for each in self.slices()], dim)


def _batched(pool: Callable, dims: int, tensor: Tensor) -> Tensor:
    return pool(tensor) if tensor.dim() == dims + 2 else pool(tensor.unsqueeze(0)).squeeze(0)


def max_pool_with_indices(
    dims: int, tensor: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> Tuple[Tensor, Tensor]:
    shape = tensor.shape[-dims:]
    windows = _Windows(shape, kernel, stride, padding, dilation, ceil)
    values, best = windows.stacked(tensor, -math.inf, -1).max(-1, keepdim=True)
    places = windows.stacked(torch.arange(shape.numel()).view(shape), 0, -1)
    return values.squeeze(-1), places.expand(*best.shape[:-1], -1).gather(-1, best).squeeze(-1)


def _max_pool(
    dims: int, tensor: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> Tensor:
    windows = _Windows(tensor.shape[-dims:], kernel, stride, padding, dilation, ceil)
    if current().spells_out:
        stacked = windows.stacked(tensor, -math.inf, -1)
        return torch.where(stacked.argmax(-1, keepdim=True) == torch.arange(stacked.shape[-1]), stacked, 0).sum(-1)
    if set(windows.dilation) != {1} or not tensor.is_floating_point():
        return max_pool_with_indices(dims, tensor, kernel, stride, padding, dilation, ceil)[0]
    padding = windows.padding
    if ceil:
        tensor, padding = F.pad(tensor, windows.widths, value=-math.inf), [0] * dims
    pool = lambda batch: emit(
        "max_pool", [batch, windows.kernel, windows.stride, padding], [*batch.shape[:2], *windows.counts], batch.dtype
    )
    return _batched(pool, dims, tensor)


def _avg_pool(
    dims: int, tensor: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, ceil: bool = False, *rest: Any
) -> Tensor:
    """The device averages whole windows, and a constant makes up for any other divisor."""
    windows = _Windows(tensor.shape[-dims:], kernel, stride, padding, 1, ceil)
    pool = lambda batch: emit(
        "avg_pool", [batch, windows.kernel, windows.stride], [*batch.shape[:2], *windows.counts], batch.dtype
    )
    pooled = _batched(pool, dims, F.pad(tensor, windows.widths))
    ones, reference = torch.ones(1, 1, *tensor.shape[-dims:]), getattr(aten, f"avg_pool{dims}d")
    wanted = reference(ones, windows.kernel, windows.stride, windows.padding, ceil, *rest)
    factors = (wanted / reference(F.pad(ones, windows.widths), windows.kernel, windows.stride))[0, 0]
    return pooled if bool((factors == 1).all()) else pooled * factors.to(tensor.dtype)


def _adaptive_max_pool(tensor: Tensor, size: List[int]) -> Tuple[Tensor, Tensor]:
    shape, places = tensor.shape[-len(size) :], torch.zeros((1,) * 2 * len(size), dtype=torch.long)
    for position, (length, count) in enumerate(zip(shape, size)):
        starts, ends = torch.arange(count) * length // count, (torch.arange(1, count + 1) * length + count - 1) // count
        offsets = torch.arange(int((ends - starts).max()))  # a shorter window repeats its last element
        own = torch.minimum(
            along(starts, position, places) + along(offsets, len(size) + position, places),
            along(ends - 1, position, places),
        )
        places = places * length + own
    places = places.flatten(len(size))
    values, best = tensor.flatten(-len(size))[..., places].max(-1, keepdim=True)
    return values.squeeze(-1), places.expand(*best.shape[:-1], -1).gather(-1, best).squeeze(-1)


def _max_unpool(tensor: Tensor, indices: Tensor, size: List[int], *_: Any) -> Tensor:
    flat = torch.zeros(*tensor.shape[: -len(size)], math.prod(size), dtype=tensor.dtype)
    return flat.scatter(-1, indices.flatten(-len(size)), tensor.flatten(-len(size))).unflatten(-1, size)


for _dims in (1, 2, 3):
    REWRITES[f"max_pool{_dims}d"] = partial(_max_pool, _dims)
    REWRITES[f"max_pool{_dims}d_with_indices"] = partial(max_pool_with_indices, _dims)
for _dims in (2, 3):
    REWRITES[f"avg_pool{_dims}d"] = partial(_avg_pool, _dims)
    REWRITES.update({f"adaptive_max_pool{_dims}d": _adaptive_max_pool, f"max_unpool{_dims}d": _max_unpool})


@rewrite("im2col")
def _unfold(tensor: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    stacked = _Windows(tensor.shape[-2:], kernel, stride, padding, dilation, False).stacked(tensor, 0, -3)
    return stacked.flatten(-4, -3).flatten(-2)


@rewrite("col2im")
def _fold(columns: Tensor, size: List[int], *settings: Any) -> Tensor:
    area = math.prod(size)
    places = _unfold(torch.arange(1, area + 1).view(1, *size), *settings).reshape(-1)  # 0 is the padding
    columns = columns.reshape(*columns.shape[:-2], -1, len(places))
    summed = torch.zeros(*columns.shape[:-1], area + 1, dtype=columns.dtype).index_add(-1, places, columns)
    return summed[..., 1:].unflatten(-1, size)


@rewrite("pixel_shuffle")
def _pixel_shuffle(tensor: Tensor, factor: int) -> Tensor:
    *batch, _, height, width = tensor.shape
    cells = tensor.reshape(-1, factor, factor, height, width).permute(0, 3, 1, 4, 2)
    return cells.reshape(*batch, -1, height * factor, width * factor).clone()


@rewrite("pixel_unshuffle")
def _pixel_unshuffle(tensor: Tensor, factor: int) -> Tensor:
    *batch, _, height, width = tensor.shape
    cells = tensor.reshape(-1, height // factor, factor, width // factor, factor).permute(0, 2, 4, 1, 3)
    return cells.reshape(*batch, -1, height // factor, width // factor).clone()


def _coordinate(grid: Tensor, size: int, padding: int, aligns: bool) -> Tensor:
    place = (grid + 1) / 2 * (size - 1) if aligns else ((grid + 1) * size - 1) / 2
    if padding == 2:  # reflection
        low, span = (0, size - 1) if aligns else (-0.5, size)
        folded = (place - low).abs().fmod(2 * span) if span else place * 0
        place = torch.where(folded < span, folded, 2 * span - folded) + low
    return F.hardtanh(place, 0, size - 1) if padding and size > 1 else place * 0 if padding else place


@rewrite("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(tensor: Tensor, grid: Tensor, interpolation: int, padding: int, aligns: bool) -> Tensor:
    if interpolation == 2:
        raise Unsupported("An IPU has no bicubic `grid_sample`. Use the bilinear one.")
    sides = []  # for each dimension, the neighbours and their weights
    for size, coordinate in zip(tensor.shape[2:], grid.flatten(1, -2).unbind(-1)[::-1]):
        place = _coordinate(coordinate, size, padding, aligns)
        below = place.floor()
        pairs = [(place.round(), 1)] if interpolation else [(below, 1 - (place - below)), (below + 1, place - below)]
        sides.append([(at.clamp(0, size - 1).long(), share * ((at >= 0) & (at < size)), size) for at, share in pairs])
    total: Any = 0
    for corner in itertools.product(*sides):
        index: Any = 0
        weight: Any = 1
        for at, share, size in corner:
            index, weight = index * size + at, weight * share
        picked = tensor.flatten(2).gather(2, index.unsqueeze(1).expand(-1, tensor.shape[1], -1))
        total = total + picked * weight.unsqueeze(1)
    return total.unflatten(2, grid.shape[1:-1])


@rewrite("affine_grid_generator")
def _affine_grid(theta: Tensor, size: List[int], aligns: bool) -> Tensor:
    identity = torch.eye(*theta.shape[1:]).unsqueeze(0)
    base = F.pad(aten.affine_grid_generator(identity, [1, *size[1:]], aligns), (0, 1), value=1)
    return (base.flatten(1, -2).to(theta.dtype) @ theta.transpose(1, 2)).unflatten(1, size[2:])

"""Rewrites pooling, resizing and padding.

An operator that is linear along each dimension becomes a constant matrix, which torch's own operator works out.
"""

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
# These are ATen's numbers for the modes of `grid_sample`.
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _per_dimension(setting: Any, dims: int) -> List[int]:
    """Returns a setting, such as a stride, as a list with an entry for each of ``dims`` dimensions."""
    setting = [setting] if isinstance(setting, int) else list(setting)
    return setting * (dims // len(setting))


def _times_matrix(tensor: Tensor, dim: int, matrix: Tensor) -> Tensor:
    """Multiplies the tensor along ``dim`` by a constant matrix, with a cheaper operator if the matrix allows it.

    ``matrix`` has a row for each element along ``dim``, and a column for each element of the result.
    """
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
    """Lowers an operator that is linear along each of the last ``dims`` dimensions, one dimension at a time.

    ``apply(example, position)`` runs torch's operator along one of them. On an identity matrix, that gives its matrix.
    """
    for position in range(dims):
        dim = tensor.dim() - dims + position
        size = tensor.shape[dim]
        # The other dimensions have two elements, since torch treats a single one in its own way.
        example = torch.eye(size).reshape(size, 1, *(size if each == position else 1 for each in range(dims)))
        example = example.expand(size, 1, *(size if each == position else 2 for each in range(dims))).contiguous()
        tensor = _times_matrix(tensor, dim, apply(example, position).movedim(2 + position, 1).flatten(2)[:, :, 0])
    return tensor


def _only(settings: Sequence[Any], position: int, others: Any) -> List[Any]:
    """Returns the settings with ``others`` in place of all but the one at ``position``."""
    return [setting if each == position else others for each, setting in enumerate(settings)]


def _resize(name: str, tensor: Tensor, size: Optional[List[int]], *settings: Any) -> Any:
    if size is None:  # this overload works out the size from the scales, and calls the other
        return NotImplemented
    # The settings are `align_corners`, if the operator has it, and then the scales that were given.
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


class _KernelPositions:
    """The positions that a sliding kernel takes on the last dimensions of a tensor, whose sizes are ``shape``."""

    def __init__(
        self, shape: Sequence[int], kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> None:
        dims = len(shape)
        self.kernel, self.padding, self.dilation = (_per_dimension(each, dims) for each in (kernel, padding, dilation))
        self.stride = _per_dimension(stride or kernel, dims)
        self.counts: List[int] = []  #: the number of positions along each dimension, which is the result's size
        self.widths: List[int] = []  #: the padding that they need, as `F.pad` takes it
        for size, length, step, pad, gap in zip(shape, self.kernel, self.stride, self.padding, self.dilation):
            reach = gap * (length - 1) + 1
            room = size + 2 * pad - reach
            count = (room + step - 1 if ceil_mode else room) // step + 1
            if ceil_mode and (count - 1) * step >= size + pad:  # no window may start in the padding at the end
                count -= 1
            self.counts.append(count)
            self.widths = [pad, max((count - 1) * step + reach - size - pad, 0), *self.widths]

    def slices(self) -> List[Tuple[Any, ...]]:
        """Returns an index for each element of the kernel, which picks all that it meets of the padded tensor."""
        offsets = [range(0, length * gap, gap) for length, gap in zip(self.kernel, self.dilation)]
        indices = []
        for starts in itertools.product(*offsets):
            runs = zip(starts, self.counts, self.stride)
            indices.append((..., *(slice(start, start + (count - 1) * step + 1, step) for start, count, step in runs)))
        return indices

    def stacked(self, tensor: Tensor, fill: float, dim: int) -> Tensor:
        """Pads the tensor with ``fill``, and returns the elements of every window along a new dimension ``dim``."""
        padded = F.pad(tensor, self.widths, value=fill)
        return torch.stack([padded[each] for each in self.slices()], dim)


def _batched(pool: Callable, dims: int, tensor: Tensor) -> Tensor:
    """Applies ``pool``, which needs a batch dimension, to a tensor that may lack one."""
    return pool(tensor) if tensor.dim() == dims + 2 else pool(tensor.unsqueeze(0)).squeeze(0)


def _max_pool_with_indices(
    dims: int,
    tensor: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tuple[Tensor, Tensor]:
    shape = tensor.shape[-dims:]
    windows = _KernelPositions(shape, kernel, stride, padding, dilation, ceil_mode)
    values, best = windows.stacked(tensor, -math.inf, -1).max(-1, keepdim=True)
    positions = windows.stacked(torch.arange(shape.numel()).view(shape), 0, -1)
    return values.squeeze(-1), positions.expand(*best.shape[:-1], -1).gather(-1, best).squeeze(-1)


def _max_pool(
    dims: int,
    tensor: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    windows = _KernelPositions(tensor.shape[-dims:], kernel, stride, padding, dilation, ceil_mode)
    if current().avoids_fused_operators:
        stacked = windows.stacked(tensor, -math.inf, -1)
        return torch.where(stacked.argmax(-1, keepdim=True) == torch.arange(stacked.shape[-1]), stacked, 0).sum(-1)
    if set(windows.dilation) != {1} or not tensor.is_floating_point():
        return _max_pool_with_indices(dims, tensor, kernel, stride, padding, dilation, ceil_mode)[0]
    padding = windows.padding
    if ceil_mode:
        tensor, padding = F.pad(tensor, windows.widths, value=-math.inf), [0] * dims
    pool = lambda batch: emit(
        "max_pool", [batch, windows.kernel, windows.stride, padding], [*batch.shape[:2], *windows.counts], batch.dtype
    )
    return _batched(pool, dims, tensor)


def _avg_pool(
    dims: int, tensor: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False, *rest: Any
) -> Tensor:
    """Lowers average pooling. The device averages whole windows, and a constant corrects for any other divisor."""
    windows = _KernelPositions(tensor.shape[-dims:], kernel, stride, padding, 1, ceil_mode)
    pool = lambda batch: emit(
        "avg_pool", [batch, windows.kernel, windows.stride], [*batch.shape[:2], *windows.counts], batch.dtype
    )
    pooled = _batched(pool, dims, F.pad(tensor, windows.widths))
    reference = getattr(aten, f"avg_pool{dims}d")
    ones = torch.ones(1, 1, *tensor.shape[-dims:])
    wanted = reference(ones, windows.kernel, windows.stride, windows.padding, ceil_mode, *rest)
    factors = (wanted / reference(F.pad(ones, windows.widths), windows.kernel, windows.stride))[0, 0]
    return pooled if bool((factors == 1).all()) else pooled * factors.to(tensor.dtype)


def _adaptive_max_pool(tensor: Tensor, size: List[int]) -> Tuple[Tensor, Tensor]:
    """Gathers the elements of every window with a constant index, and returns their maxima and indices."""
    shape = tensor.shape[-len(size) :]
    # For each dimension, the index has one dimension that counts the windows and one that runs through a window.
    positions = torch.zeros([1] * (2 * len(size)), dtype=torch.long)
    for position, (length, count) in enumerate(zip(shape, size)):
        starts = torch.arange(count) * length // count
        ends = (torch.arange(1, count + 1) * length + count - 1) // count
        offsets = torch.arange(int((ends - starts).max()))  # a shorter window repeats its last element
        own = torch.minimum(
            along(starts, position, positions) + along(offsets, len(size) + position, positions),
            along(ends - 1, position, positions),
        )
        positions = positions * length + own
    positions = positions.flatten(len(size))
    values, best = tensor.flatten(-len(size))[..., positions].max(-1, keepdim=True)
    return values.squeeze(-1), positions.expand(*best.shape[:-1], -1).gather(-1, best).squeeze(-1)


def _max_unpool(tensor: Tensor, indices: Tensor, size: List[int], *_: Any) -> Tensor:
    flat = torch.zeros(*tensor.shape[: -len(size)], math.prod(size), dtype=tensor.dtype)
    return flat.scatter(-1, indices.flatten(-len(size)), tensor.flatten(-len(size))).unflatten(-1, size)


for _dims in (1, 2, 3):
    REWRITES[f"max_pool{_dims}d"] = partial(_max_pool, _dims)
    REWRITES[f"max_pool{_dims}d_with_indices"] = partial(_max_pool_with_indices, _dims)
for _dims in (2, 3):
    REWRITES[f"avg_pool{_dims}d"] = partial(_avg_pool, _dims)
    REWRITES.update({f"adaptive_max_pool{_dims}d": _adaptive_max_pool, f"max_unpool{_dims}d": _max_unpool})


@rewrite("im2col")
def _unfold(tensor: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    stacked = _KernelPositions(tensor.shape[-2:], kernel, stride, padding, dilation, False).stacked(tensor, 0, -3)
    return stacked.flatten(-4, -3).flatten(-2)


@rewrite("col2im")
def _fold(columns: Tensor, size: List[int], *settings: Any) -> Tensor:
    area = math.prod(size)
    positions = _unfold(torch.arange(1, area + 1).view(1, *size), *settings).reshape(-1)  # 0 is the padding
    columns = columns.reshape(*columns.shape[:-2], -1, len(positions))
    summed = torch.zeros(*columns.shape[:-1], area + 1, dtype=columns.dtype).index_add(-1, positions, columns)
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


def _coordinate(grid: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """Turns a grid's coordinates, which run from -1 to 1, into pixels, and applies the padding mode."""
    pixel = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    if padding == _REFLECTION:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        folded = (pixel - low).abs().fmod(2 * span) if span else pixel * 0
        pixel = torch.where(folded < span, folded, 2 * span - folded) + low
    if padding == _ZEROS:
        return pixel
    return F.hardtanh(pixel, 0, size - 1) if size > 1 else pixel * 0


@rewrite("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(tensor: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool) -> Tensor:
    if interpolation == _BICUBIC:
        raise Unsupported("An IPU has no bicubic `grid_sample`. Use the bilinear one.")
    sides = []  # for each dimension, the neighbours and their weights
    for size, coordinate in zip(tensor.shape[2:], grid.flatten(1, -2).unbind(-1)[::-1]):
        pixel = _coordinate(coordinate.float(), size, padding, align_corners)  # float16 would miss the pixel
        below = pixel.floor()
        pairs: List[Tuple[Tensor, Any]]
        if interpolation == _NEAREST:
            pairs = [(pixel.round(), 1)]
        else:
            pairs = [(below, 1 - (pixel - below)), (below + 1, pixel - below)]
        side = []
        for neighbour, share in pairs:
            clamped = neighbour.clamp(0, size - 1).long()
            is_inside = (neighbour >= 0) & (neighbour < size)
            side.append((clamped, share * is_inside, size))
        sides.append(side)
    total: Any = 0
    for corner in itertools.product(*sides):
        index: Any = 0
        weight: Any = 1
        for neighbour, share, size in corner:
            index, weight = index * size + neighbour, weight * share
        picked = tensor.flatten(2).gather(2, index.unsqueeze(1).expand(-1, tensor.shape[1], -1))
        total = total + picked * weight.to(tensor.dtype).unsqueeze(1)
    return total.unflatten(2, grid.shape[1:-1])


@rewrite("affine_grid_generator")
def _affine_grid(theta: Tensor, size: List[int], align_corners: bool) -> Tensor:
    identity = torch.eye(*theta.shape[1:]).unsqueeze(0)
    base = F.pad(aten.affine_grid_generator(identity, [1, *size[1:]], align_corners), (0, 1), value=1)
    return (base.flatten(1, -2).to(theta.dtype) @ theta.transpose(1, 2)).unflatten(1, size[2:])

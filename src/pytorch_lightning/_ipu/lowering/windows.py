"""Reads and replaces a part of a tensor that is given by its strides, with operators that share no memory."""

from typing import List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor


class Window(NamedTuple):
    """A view's place in a contiguous tensor."""

    shape: Tuple[int, ...]
    stride: Tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: Tensor) -> "Window":
        return cls(tuple(view.shape), view.stride(), int(view.storage_offset()))

    def positions(self) -> np.ndarray:
        steps = np.ix_(*(np.arange(size) * stride for size, stride in zip(self.shape, self.stride)))
        return np.asarray(sum(steps, np.full(self.shape, self.offset)))

    def order(self) -> List[int]:
        """Its dimensions, from the outermost in memory."""
        return sorted(range(len(self.shape)), key=lambda dim: -self.stride[dim])

    def box(self, whole: Sequence[int]) -> Optional[List[range]]:
        """The range in each dimension of ``whole``, if the window is such a block once it is put in ``order``."""
        positions = self.positions().transpose(self.order()).reshape(-1)
        first, last = (np.unravel_index(position, whole) for position in (positions[0], positions[-1]))
        ranges = [range(int(start), int(end) + 1) for start, end in zip(first, last)]
        block = np.ravel_multi_index(np.ix_(*ranges), whole) if ranges and all(ranges) else np.zeros(1)
        return ranges if np.array_equal(block.reshape(-1), positions) else None


def _indices(positions: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(positions.astype(np.int32)).to(like.device)


def read(whole: Tensor, window: Window) -> Tensor:
    box, order = window.box(whole.shape), window.order()
    if box is None:
        return whole.reshape(-1).index_select(0, _indices(window.positions().reshape(-1), whole)).view(window.shape)
    for dim, part in enumerate(box):
        whole = whole.narrow(dim, part.start, len(part))
    ordered = whole.reshape([window.shape[dim] for dim in order])
    return ordered.permute(np.argsort(order).tolist()) if order != sorted(order) else ordered


def replaced(whole: Tensor, window: Window, part: Tensor) -> Tensor:
    box, order = window.box(whole.shape), window.order()
    if box is not None:
        part = part.permute(order) if order != sorted(order) else part
        return _with_block(whole, box, part.reshape([len(each) for each in box]), 0)
    sources = np.arange(whole.numel())
    sources[window.positions().reshape(-1)] = whole.numel() + np.arange(part.numel())
    both = torch.cat([whole.reshape(-1), part.reshape(-1)])
    return both.index_select(0, _indices(sources, whole)).view(whole.shape)


def _with_block(whole: Tensor, box: List[range], block: Tensor, dim: int) -> Tensor:
    if dim == whole.dim():
        return block
    start, stop, size = box[dim].start, box[dim].stop, whole.shape[dim]
    middle = _with_block(whole.narrow(dim, start, stop - start), box, block, dim + 1)
    before = [whole.narrow(dim, 0, start)] if start else []
    after = [whole.narrow(dim, stop, size - stop)] if stop < size else []
    return torch.cat([*before, middle, *after], dim) if before or after else middle

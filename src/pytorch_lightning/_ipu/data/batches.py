"""Joins micro-batches into the batch that Lightning sees, and takes that batch apart again for the device."""

import os
from itertools import accumulate, chain
from typing import Any, Dict, List, Optional, Sequence

import numpy as np
import torch
from torch import Tensor

from ...utilities.exceptions import MisconfigurationException
from . import trees
from .trees import PerMicroBatch

#: Leaves that stay on the host, so that they may change from batch to batch.
HOST_LEAVES = (str, bytes, os.PathLike, np.ndarray)
_INT32_LIMIT = 2**31


def count_samples(batch: Any) -> int:
    """As Lightning guesses it: the length of the first tensor."""
    first = next((leaf for leaf in trees.leaves_of(batch) if isinstance(leaf, Tensor)), None)
    return len(first) if first is not None and first.dim() else 1


def sizes_of(samples: int, batch_size: int) -> List[int]:
    return [min(batch_size, samples - start) for start in range(0, samples, batch_size)]


def count_sizes(samples: int, batch_size: int) -> Dict[int, int]:
    """How many batches have each size."""
    full, rest = divmod(samples, batch_size)
    return {size: count for size, count in ((batch_size, full), (rest, 1)) if size and count}


def join(parts: List[Any], sizes: Sequence[int]) -> Any:
    """The inverse of :func:`split`."""
    first = parts[0]
    if all(isinstance(part, Tensor) and part.dim() for part in parts):
        alike = all((part.shape[1:], part.dtype) == (first.shape[1:], first.dtype) for part in parts)
        proportional = all(len(part) * sizes[0] == len(first) * size for part, size in zip(parts, sizes))
        return torch.cat(parts) if alike and proportional else PerMicroBatch(parts)
    if all(map(trees.is_column, parts)):
        per_sample = all(len(part) == size for part, size in zip(parts, sizes))
        return type(first)(chain.from_iterable(parts)) if per_sample else PerMicroBatch(parts)
    zipped = trees.zip_children(parts)
    if zipped is not None:
        children = [join(children, sizes) for children in zipped[1]]
        # PopTorch's parsers can put back only tensors.
        is_parsed = isinstance(zipped[0], int) and not isinstance(first, (list, tuple))
        if not (is_parsed and any(isinstance(child, PerMicroBatch) for child in children)):
            return trees.rebuild(first, zipped[0], children)
    is_constant = all(isinstance(part, trees.PRIMITIVES) and part == first for part in parts)
    return first if is_constant else PerMicroBatch(parts)


def split(node: Any, sizes: Sequence[int]) -> List[Any]:
    """The micro-batches of a batch, which holds ``sizes`` samples of each."""
    total = sum(sizes)
    if isinstance(node, PerMicroBatch):
        return list(node)
    if len(sizes) == 1:
        return [node]
    if isinstance(node, Tensor) and node.dim():
        if any(len(node) * size % total for size in sizes):
            raise MisconfigurationException(
                f"A tensor of shape {tuple(node.shape)} cannot be cut along its first dimension into {len(sizes)}"
                " micro-batches. Give each tensor that a `poptorch.DataLoader` yields one row for each sample."
            )
        return list(node.split([len(node) * size // total for size in sizes]))
    if (trees.is_column(node) or (isinstance(node, np.ndarray) and node.ndim)) and len(node) == total:
        return [node[end - size : end] for size, end in zip(sizes, accumulate(sizes))]
    found = trees.branches(node)
    if found is None or not found[1]:
        return [node] * len(sizes)
    columns = [split(child, sizes) for child in found[1]]
    return [trees.rebuild(node, found[0], list(children)) for children in zip(*columns)]


class MicroBatch:
    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self.leaves: List[Any] = []
        shape = trees.flatten(tree, self.leaves)
        #: Equal for micro-batches that one program can take.
        self.signature: Any = (shape, [_describe(leaf) for leaf in self.leaves])


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape), leaf.dtype
    return type(leaf) if isinstance(leaf, HOST_LEAVES) else [type(leaf), leaf]


def _describe_even_part(leaf: Any, parts: int) -> Any:
    shape = leaf.shape if isinstance(leaf, Tensor) else ()
    return ((shape[0] // parts, *shape[1:]), leaf.dtype) if shape and not shape[0] % parts else None


def describe_difference(before: Any, after: Any) -> str:
    """Names what differs between two signatures."""

    def show(description: Any) -> str:
        if isinstance(description, tuple):
            return f"a {str(description[1]).replace('torch.', '')} tensor of shape {description[0]}"
        return f"the Python value {description[1]!r}" if isinstance(description, list) else description.__name__

    differing = [(old, new) for old, new in zip(before[1], after[1]) if old != new]
    if before[0] != after[0] and not (differing and isinstance(differing[0][0], tuple)):
        return "the batch has another structure"
    return f"the batch has {show(differing[0][1])} in place of {show(differing[0][0])}"


class HostBatch:
    """One batch of Lightning's, seen as its micro-batches. The usual batch of even tensors is never copied."""

    def __init__(self, batch: Any, sizes: Optional[Sequence[int]], slots: int) -> None:
        """``sizes`` is ``None`` for a batch of ``slots`` equal micro-batches."""
        self._batch, self._sizes = batch, sizes
        self._micro_batches: List[MicroBatch] = []
        self._leaves: List[Any] = []
        self.count = slots if sizes is None else len(sizes)
        shape = trees.flatten(batch, self._leaves)
        self._even_signature: Any = None
        if sizes is None:
            descriptions = [_describe_even_part(leaf, slots) for leaf in self._leaves]
            self._even_signature = None if None in descriptions else (shape, descriptions)

    def __getitem__(self, index: int) -> MicroBatch:
        if not self._micro_batches:
            sizes = self._sizes or [max(self._even_rows() // self.count, 1)] * self.count
            self._micro_batches = [MicroBatch(tree) for tree in split(self._batch, sizes)]
        return self._micro_batches[index]

    def _even_rows(self) -> int:
        first = next((leaf for leaf in self._leaves if isinstance(leaf, (Tensor, PerMicroBatch))), None)
        return sum(map(count_samples, first)) if isinstance(first, PerMicroBatch) else count_samples(first)

    def signature(self, index: int) -> Any:
        return self._even_signature or self[index].signature

    def alike_until(self, start: int) -> int:
        """The end of the run of micro-batches that share the signature of the one at ``start``."""
        if self._even_signature is not None:
            return self.count
        signature = self[start].signature
        return next((index for index in range(start, self.count) if self[index].signature != signature), self.count)

    def tensors(self, start: int, stop: int, slots: int) -> List[Tensor]:
        """The device's inputs for these micro-batches. Copies of the last one fill the spare slots."""
        if self._even_signature is not None and stop - start == slots == self.count:
            tensors = self._leaves
        else:
            rows = [self[min(start + slot, stop - 1)].leaves for slot in range(slots)]
            columns = [column for column in zip(*rows) if isinstance(column[0], Tensor)]
            tensors = [torch.cat(column) if column[0].dim() else torch.stack(column) for column in columns]
        return [_for_device(tensor) for tensor in tensors]


def _for_device(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.int64 and tensor.numel():
        # For a batch of labels, a list is several times as fast as any reduction.
        values = tensor.tolist() if tensor.dim() == 1 and len(tensor) <= 256 else list(map(int, tensor.aminmax()))
        low, high = min(values), max(values)
        if low < -_INT32_LIMIT or high >= _INT32_LIMIT:
            raise ValueError(
                f"The batch holds the integer {high if high >= _INT32_LIMIT else low}, which would wrap around: an IPU"
                " has 32-bit integers. Map such values to smaller ones, or keep them in the batch as strings."
            )
    return (tensor.detach() if tensor.requires_grad else tensor).contiguous()

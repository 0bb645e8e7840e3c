"""Counts, cuts and fills batches along their first dimension."""

from itertools import accumulate
from typing import Any, List, Sequence

import numpy as np
from torch import Tensor

from ...utilities.exceptions import MisconfigurationException
from ..base import trees


def count_samples(batch: Any) -> int:
    """As Lightning guesses it: the length of the first tensor."""
    first = next(iter(trees.tensors_of(batch)), None)
    return len(first) if first is not None and first.dim() else 1


def _has_rows(node: Any, count: int) -> bool:
    is_array = isinstance(node, (Tensor, np.ndarray)) and node.ndim > 0
    return (is_array or trees.is_column(node)) and len(node) == count


def split(node: Any, sizes: Sequence[int]) -> List[Any]:
    """The micro-batches of a batch that holds ``sizes`` samples of each. Copies, as a loader may reuse memory."""
    total = sum(sizes)
    if isinstance(node, Tensor) and node.dim():
        if any(len(node) * size % total for size in sizes):
            raise MisconfigurationException(
                f"A tensor of shape {tuple(node.shape)} cannot be cut along its first dimension into {len(sizes)}"
                " micro-batches. Give each tensor that a `poptorch.DataLoader` yields one row for each sample."
            )
        return [part.clone() for part in node.split([len(node) * size // total for size in sizes])]
    if _has_rows(node, total):
        return [node[end - size : end] for size, end in zip(sizes, accumulate(sizes))]
    found = trees.branches(node)
    if found is None or not found[1]:
        return [node] * len(sizes)
    columns = [split(child, sizes) for child in found[1]]
    return [trees.rebuild(node, found[0], list(children)) for children in zip(*columns)]


def filled(batch: Any, size: int) -> Any:
    """The batch, with its samples repeated until it has ``size``."""
    count = count_samples(batch)
    rows = [row % count for row in range(size)]

    def fill(node: Any) -> Any:
        if _has_rows(node, count):
            return node[rows] if isinstance(node, (Tensor, np.ndarray)) else type(node)(node[row] for row in rows)
        found = trees.branches(node)
        return node if found is None else trees.rebuild(node, found[0], list(map(fill, found[1])))

    return batch if count == size else fill(batch)

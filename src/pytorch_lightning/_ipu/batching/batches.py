"""Counts and fills batches along their first dimension."""

from typing import Any

import numpy as np
from torch import Tensor

from ..base import trees


def count_samples(batch: Any) -> int:
    """As Lightning guesses it: the length of the first tensor."""
    first = next(iter(trees.tensors_of(batch)), None)
    return len(first) if first is not None and first.dim() else 1


def _has_rows(node: Any, count: int) -> bool:
    is_array = isinstance(node, (Tensor, np.ndarray)) and node.ndim > 0
    return (is_array or trees.is_column(node)) and len(node) == count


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

"""Counts and fills batches along their first dimension."""

from typing import Any

import numpy as np
from torch import Tensor

from ..base import trees
from ..base.tensors import bytes_of

_BATCHES_PER_ROUND, _BYTES_PER_ROUND = 64, 2**28


def count_samples(batch: Any) -> int:
    """Returns the size of a batch as Lightning guesses it, which is the length of the first tensor."""
    first = next(iter(trees.tensors_of(batch)), None)
    return len(first) if first is not None and first.dim() else 1


def _has_rows(node: Any, count: int) -> bool:
    is_array = isinstance(node, (Tensor, np.ndarray)) and node.ndim > 0
    return (is_array or trees.is_column(node)) and len(node) == count


def filled(batch: Any, size: int) -> Any:
    """Returns the batch with its samples repeated until there are ``size`` of them."""
    count = count_samples(batch)
    rows = [row % count for row in range(size)]

    def fill(node: Any) -> Any:
        if _has_rows(node, count):
            if isinstance(node, (Tensor, np.ndarray)):
                return node[rows]
            return type(node)(node[row] for row in rows)
        found = trees.branches(node)
        if found is None:
            return node
        keys, children = found
        return trees.rebuild(node, keys, list(map(fill, children)))

    return batch if count == size else fill(batch)


def batches_per_round(per_call: int, batch: Any = None) -> int:
    """Returns how many batches like this one are worth handling together, as a multiple of ``per_call``."""
    size = sum(map(bytes_of, trees.tensors_of(batch)))
    wanted = min(_BATCHES_PER_ROUND, _BYTES_PER_ROUND // max(size, 1))
    return per_call * max(1, wanted // per_call)

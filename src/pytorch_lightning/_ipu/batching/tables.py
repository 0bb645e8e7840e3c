"""Takes a batch out of a ``TensorDataset`` with one operator for each column, where torch takes one for each sample."""

from typing import Any, List, Optional

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate


class TableFetcher:
    """Takes the place of torch's fetcher in a loader for which :func:`is_table` holds, and gives the same batches."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def fetch(self, indices: Any) -> Any:
        found = _rows(self._stock.dataset, indices)
        return self._stock.fetch(indices) if found is None else found


def is_table(dataset: Any, collate: Any) -> bool:
    """Tells whether the batches are rows of a ``TensorDataset``, or of a subset of one, collated by default."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is TensorDataset and collate is default_collate


def _rows(dataset: Any, indices: Any) -> Optional[List[Tensor]]:
    """Returns these rows of each column, or ``None`` for anything unusual, which is left to torch's own fetcher."""
    if type(dataset) is Subset:
        return _rows(dataset.dataset, [dataset.indices[index] for index in indices])
    is_dense = all(type(each) is Tensor and each.layout is torch.strided for each in dataset.tensors)
    if not is_dense or set(map(type, indices)) != {int} or not 0 <= min(indices) <= max(indices) < len(dataset):
        return None
    rows = torch.tensor(indices)
    return [column.index_select(0, rows).contiguous() for column in dataset.tensors]

"""One process's share of a dataset."""

from typing import Any, Optional

import torch
from torch.utils.data import Dataset

from ..errors import createPoptorchError
from ..options import Options


class Shard(Dataset):
    """A contiguous slice of the dataset, or of a permutation of it on which all processes agree."""

    def __init__(self, dataset: Any, options: Options, batch_size: int, drop_last: bool) -> None:
        rank, processes = options.Distributed.processId, options.Distributed.numProcesses
        share, extra = divmod(len(dataset), processes)
        if drop_last:
            share, extra = share - share % batch_size, 0
            if share == 0:
                raise createPoptorchError(
                    f"{len(dataset)} samples cannot give each of {processes} processes a batch of {batch_size}. Use"
                    " a smaller batch or fewer processes."
                )
        self._dataset = dataset
        self._start = rank * share + min(rank, extra)
        self._length = share + (rank < extra)
        self._spare = len(dataset) % share if drop_last else 0
        self._shuffles = 0
        self._random_state: Optional[torch.Tensor] = None
        self._indices: Optional[torch.Tensor] = None
        self._seed = options.random_seed if options.exists("random_seed") else None

    def shuffle(self) -> None:
        generator = torch.Generator()
        if self._random_state is None:
            assert self._seed is not None
            generator.manual_seed(self._seed)
        else:
            generator.set_state(self._random_state)
        order = torch.randperm(len(self._dataset), generator=generator)
        self._random_state = generator.get_state()
        self._shuffles += 1
        # Every other epoch slides the slices over the positions that drop_last leaves out.
        start = self._start + self._spare * (self._shuffles % 2)
        if self._indices is None:
            # Shared, so that persistent workers see each new order.
            self._indices = torch.empty(self._length, dtype=order.dtype).share_memory_()
        self._indices.copy_(order[start : start + self._length])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        # As in PopTorch, a shuffled dataset is indexed with a 0-d tensor, not an int.
        return self._dataset[self._start + index if self._indices is None else self._indices[index].clone()]

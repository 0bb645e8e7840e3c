"""Divides a loader that has no indices among several processes.

If the loader yields the same batches in all processes, each takes every n-th batch. Otherwise it is sharded already,
and each process keeps all its own batches.
"""

import copy
import hashlib
import os
from itertools import chain, islice
from typing import Any, Callable, Iterator, List, Optional

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ...utilities.data import sized_len
from ...utilities.exceptions import MisconfigurationException
from ..base import trees
from ..base.processes import Processes
from .batches import count_samples, filled
from .feeds import is_stateful, rounds_of, share_length
from .iterators import continued

_FIRST_BATCHES = 8  # so many that two shuffles do not begin alike by chance


class Stream:
    """One process's view of a loader without indices, which takes the loader's place in a run with several processes.

    The processes compare the batches that they share out. In training they all take the same number of steps, with
    batches of the same size.
    """

    def __init__(
        self,
        source: Any,
        processes: Processes,
        training: bool,
        may_share: bool,
        is_paired: bool,
        is_for_loop: Callable[[], bool],
    ) -> None:
        """Reads the first batches of ``source`` if it has to decide at once whether to share them out.

        ``may_share`` tells whether the Trainer allows sharing. ``is_paired`` tells whether the loop reads other loaders
        in step with this one. ``is_for_loop`` tells whether Lightning's loop is the one that reads, rather than a hook.
        """
        self.source, self._processes, self._training = source, processes, training
        self._is_paired, self._is_for_loop = is_paired, is_for_loop
        self._begun: Optional[Iterator[Any]] = None  # the pass that the comparison of the first batches has begun
        self._first_counts: List[int] = []  # how many batches each process has found in that comparison
        # Each worker has a last batch of its own, so then the length is a guess.
        is_guess = (
            isinstance(getattr(source, "dataset", None), IterableDataset) and getattr(source, "num_workers", 0) > 1
        )
        length = None if is_guess else sized_len(source)
        # A length is a promise. Without one, training can stop sharing at the first difference.
        self._is_settled = length is not None or not training
        self._shares = may_share and (not self._is_settled or self._begins_alike(length))
        if length is not None and self._shares:
            length = share_length(length, training, processes.rank, processes.count)
        if length is not None and training:
            length = max(processes.gather_objects(length))
        self._length = length

    def _begins_alike(self, length: Optional[int]) -> bool:
        """Tells whether the loader has the same length and the same first batches in all processes.

        The first pass goes on from the batches that are read here, since a stream may yield each batch only once.
        """
        position = copy.deepcopy(self.source.state_dict()) if is_stateful(self.source) else None
        items = continued(iter(self.source))
        first = list(islice(items, max(_FIRST_BATCHES, self._processes.count)))
        if position is None:
            self._begun = chain(first, items)
        else:  # a checkpoint may yet move it
            self.source.load_state_dict(position)
        beginnings = self._processes.gather_objects((len(first), length, _digest(first)))
        self._first_counts = [count for count, _, _ in beginnings]
        return len(set(beginnings)) == 1

    @property
    def leaves_a_process_idle(self) -> bool:
        """Tells whether the first batches show that some process will get no batch, while another does."""
        needed = self._processes.count if self._shares else 1
        return any(self._first_counts) and min(self._first_counts) < needed

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError(f"{type(self.source).__name__} has no known length")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        rank, count = (self._processes.rank, self._processes.count) if self._shares else (0, 1)
        if not self._is_for_loop():  # a hook may make its pass in one process alone
            return islice(self.source, rank, None, count)
        items = self._begun or continued(iter(self.source))
        self._begun = None
        if self._training:
            return self._for_training(items)
        # Paired loaders end and restart at other times in each process.
        rounds = rounds_of(items, count) if self._is_paired or not self._shares else self._compared_rounds(items)
        return (batches[rank] for batches in rounds if rank < len(batches))

    def _for_training(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yields this process's batch of each round, filled up to the size of the round's largest."""
        processes = self._processes
        while self._shares:
            batches = list(islice(items, processes.count))
            if not self._are_alike(batches):
                if not self._is_settled:
                    self._shares = False
                    items = chain(batches, items)
                    break
                batches = processes.broadcast(batches)
            if not batches:
                return
            yield filled(batches[processes.rank % len(batches)], max(map(count_samples, batches)))
        yield from self._evened(items)

    def _evened(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yields this process's own batches, for as long as any process has one.

        A process whose shard is shorter repeats samples, as ``DistributedSampler`` does.
        """
        latest: List[Any] = []
        while True:
            new = list(islice(items, 1))
            latest = new or latest
            sizes, have_data = zip(*self._processes.gather_objects((sum(map(count_samples, new)), bool(latest))))
            if not any(sizes):
                return
            if not all(have_data):
                raise MisconfigurationException("One of the processes has no training data. Shard the data evenly.")
            yield filled(latest[0], max(sizes))

    def _compared_rounds(self, items: Iterator[Any]) -> Iterator[List[Any]]:
        """Yields rounds of batches that are the same in all processes.

        It reads one round ahead, since a process that has no share in the last round would not ask for that round.
        """
        batches = self._common_round(items)
        while len(batches) == self._processes.count:
            current, batches = batches, self._common_round(items)
            yield current
        yield batches

    def _common_round(self, items: Iterator[Any]) -> List[Any]:
        """Returns the next round of batches, which is process 0's if the processes' rounds differ."""
        batches = list(islice(items, self._processes.count))
        return batches if self._are_alike(batches) else self._processes.broadcast(batches)

    def _are_alike(self, batches: List[Any]) -> bool:
        return len(set(self._processes.gather_objects(_digest(batches)))) == 1


def _digest(batches: List[Any]) -> bytes:
    """Returns a hash of the batches' contents that can be compared between processes."""
    digest = hashlib.sha256(str(len(batches)).encode())
    for leaf in trees.leaves_of(batches):
        if isinstance(leaf, Tensor):
            digest.update(leaf.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        elif isinstance(leaf, (np.ndarray, np.generic)):
            digest.update(repr(leaf.tolist()).encode() if leaf.dtype.hasobject else leaf.tobytes())
        elif isinstance(leaf, (*trees.PRIMITIVES, os.PathLike)):
            digest.update(repr(leaf).encode())
    return digest.digest()

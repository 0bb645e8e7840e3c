"""Loaders without indices, in several processes: one that is the same in all is shared out, any other is not."""

import copy
import hashlib
from itertools import chain, islice
from typing import Any, Callable, Iterable, Iterator, List, Optional

import numpy as np
import torch
from torch import Tensor

from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_warn
from .. import internals
from ..options import Geometry
from ..processes import Processes
from . import trees
from .batches import HOST_LEAVES
from .feeds import is_stateful
from .selection import Selection, Survey, without_short_tail

_FIRST_BATCHES = 8  # so many that two shuffles do not begin alike by chance


class StreamSelection(Selection):
    """The processes compare the batches that they share out, and end a training epoch together."""

    def __init__(
        self,
        source: Any,
        survey: Survey,
        geometry: Geometry,
        training: bool,
        peers: Processes,
        may_share: bool,
        is_paired: bool,
    ) -> None:
        """``is_paired`` tells whether the loop reads other loaders in step with this one."""
        self._peers, self._is_paired = peers, is_paired
        self._begun: Optional[Iterator[Any]] = None
        self._first_counts: List[int] = []
        # A length is a promise. Without one, training can stop sharing at the first difference.
        self._is_settled = survey.length is not None or not training
        shares = may_share and (not self._is_settled or self._begins_alike(source, survey.length))
        super().__init__(survey, geometry, training, *((peers.rank, peers.count) if shares else (0, 1)))

    def _begins_alike(self, source: Any, length: Optional[int]) -> bool:
        """The first pass goes on from here, since a stream may yield each batch only once."""
        position = copy.deepcopy(source.state_dict()) if is_stateful(source) else None
        items = iter(source)
        first = list(islice(items, max(_FIRST_BATCHES, self._peers.count)))
        if position is None:
            self._begun = chain(first, items)
        else:  # a checkpoint may yet move it
            source.load_state_dict(position)
        beginnings = self._peers.gather_objects((len(first), length, _digest(first)))
        self._first_counts = [count for count, _, _ in beginnings]
        return len(set(beginnings)) == 1

    @property
    def leaves_a_process_idle(self) -> bool:
        return any(self._first_counts) and min(self._first_counts) < self._processes

    def groups(self, items: Iterable[Any], size_of: Callable[[Any], int]) -> Iterator[List[Any]]:
        if internals.loader_being_fetched() is None:  # a hook may make its pass in one process alone
            return super().groups(items, size_of)
        begun, self._begun = self._begun or iter(items), None
        if self._training and self.survey.batch_size:  # a stream that shards itself may give the whole's length
            begun = without_short_tail(begun, size_of, [])
        return self._groups(begun, size_of, self._training_rounds if self._training else self._evaluation_rounds)

    def _training_rounds(self, items: Iterator[Any]) -> Iterator[List[Any]]:
        has_begun = False
        while True:
            batches = list(islice(items, self.per_round))
            if self._processes > 1 and not self._are_alike(batches):
                if not self._is_settled:
                    self._rank, self._processes, items = 0, 1, chain(batches, items)
                    continue
                batches = self._peers.broadcast(batches)
            if self._processes == 1 and len(set(self._peers.gather_objects(len(batches) == self.per_round))) > 1:
                self._end_early(has_begun)
                return
            has_begun = True
            yield batches

    def _end_early(self, has_begun: bool) -> None:
        if not has_begun:
            raise MisconfigurationException(
                f"The training data of one process cannot fill a device call ({self._geometry} micro-batches). Shard"
                " the data evenly, or lower the batch size."
            )
        warn_of_uneven_shards()

    def _evaluation_rounds(self, items: Iterator[Any]) -> Iterator[List[Any]]:
        if self._processes == 1 or self._is_paired:  # paired loaders end and restart at other times in each process
            yield from self._rounds(items)
            return
        # One round ahead, since a process that has no share in the last round does not ask for it.
        batches = self._common_round(items)
        while len(batches) == self.per_round:
            current, batches = batches, self._common_round(items)
            yield current
        yield batches

    def _common_round(self, items: Iterator[Any]) -> List[Any]:
        batches = list(islice(items, self.per_round))
        return batches if self._are_alike(batches) else self._peers.broadcast(batches)

    def _are_alike(self, batches: List[Any]) -> bool:
        return len(set(self._peers.gather_objects(_digest(batches)))) == 1


def warn_of_uneven_shards() -> None:
    rank_zero_warn(
        "The processes have different numbers of training batches. They take each step together, so an epoch ends with"
        " the shortest shard and drops the rest of the others. Shard the data evenly."
    )


def _digest(batches: List[Any]) -> bytes:
    digest = hashlib.sha256(str(len(batches)).encode())
    for leaf in trees.leaves_of(batches):
        if isinstance(leaf, Tensor):
            digest.update(leaf.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        elif isinstance(leaf, (np.ndarray, np.generic)):
            digest.update(repr(leaf.tolist()).encode() if leaf.dtype.hasobject else leaf.tobytes())
        elif isinstance(leaf, (*trees.PRIMITIVES, *HOST_LEAVES)):
            digest.update(repr(leaf).encode())
    return digest.digest()

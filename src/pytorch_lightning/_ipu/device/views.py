"""Finds out who else uses the memory of some tensors."""

import gc
from collections import Counter
from itertools import compress
from typing import Dict, List, Tuple

import numpy as np
from torch import Tensor, nn

from ..base.private import base_of, has_storage
from ..base.storages import count_users, phantom_array, storage_id

_PLAIN_TYPES = {Tensor, nn.Parameter}


class Views:
    """The other tensors on the storages of the weights, wherever they are kept.

    A storage counts its users, so it is cheap to tell that none is unknown. Only otherwise is the heap searched.
    """

    def __init__(self) -> None:
        self.known: List[Tensor] = []
        #: Whether a user of the memory is not among them. A NumPy array never is.
        self.are_incomplete = False
        self._surprises = 0

    def update(self, weights: List[Tensor]) -> None:
        """Finds the views of these weights. It searches the heap only if the known ones do not explain the counts."""
        self._settle(weights, self.known)
        if self.are_incomplete:
            self._surprises += 1
            is_power_of_two = self._surprises & (self._surprises - 1) == 0
            if is_power_of_two:  # ever more rarely, as a search takes tenths of a second
                self.known = []
                self._settle(weights, _tensors_in_containers())

    def _settle(self, weights: List[Tensor], candidates: List[Tensor]) -> None:
        """Keeps the candidates that share a storage with a weight, and notes whether a user is still unknown."""
        storages = {storage_id(weight): weight for weight in weights}
        users = [*weights, *(tensor for tensor in candidates if storage_id(tensor) in storages)]
        users += [base_of(user) for user in users if type(base_of(user)) in _PLAIN_TYPES]
        distinct = {id(user): user for user in users}
        counts = Counter(map(storage_id, distinct.values()))
        self.are_incomplete = any(count_users(weight) > counts[key] for key, weight in storages.items())
        for weight in weights:
            distinct.pop(id(weight), None)
        self.known = list(distinct.values())


def _tensors_in_containers() -> List[Tensor]:
    """Returns the plain CPU tensors that any Python container holds.

    That leaves out a tensor that only a NumPy array refers to, since the array is read without it.
    """
    held = gc.get_referents(*gc.get_objects())
    tensors = compress(held, map(_PLAIN_TYPES.__contains__, map(type, held)))
    return [tensor for tensor in tensors if has_storage(tensor) and tensor.is_cpu]


def overlapping(tensors: Dict[str, Tensor]) -> List[Tuple[str, str]]:
    """Returns the pairs of names whose tensors have an element in common."""
    pairs: List[Tuple[str, str]] = []
    reaching: List[Tuple[int, str]] = []
    for start, name in sorted((tensor.data_ptr(), name) for name, tensor in tensors.items()):
        reaching = [(end, other) for end, other in reaching if end > start]
        tensor = tensors[name]
        pairs += [(other, name) for _, other in reaching if np.shares_memory(_array(tensors[other]), _array(tensor))]
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        reaching.append((start + (last + 1) * tensor.element_size(), name))
    return sorted(pairs)


def _array(tensor: Tensor) -> np.ndarray:
    """Returns an array on the tensor's memory. ``Tensor.numpy`` lacks some types, and forbids any later resizing."""
    return phantom_array(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.element_size())

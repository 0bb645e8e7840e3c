"""Tensors that share memory in torch, but not on the IPU. Above all, PopTorch's ``detach`` makes a new tensor."""

import warnings
from dataclasses import dataclass
from typing import Dict, Iterable, List, Set

import torch
from torch import Tensor

from ..errors import DiffersFromTorchWarning
from .graph import Node, Value
from .recorder import storage_of


@dataclass
class Copy:
    source: Tensor
    tensor: Tensor
    node: Node
    writes_back: bool  #: whether PopTorch follows a write from here to a weight or an input
    location: str = ""  #: of the write that it followed


class Copies:
    """Works on storages. A family is those that would be one storage in torch."""

    def __init__(self) -> None:
        self.written_back: List[Copy] = []  #: a copy comes after the one that it was made from
        self._copies: Dict[int, Copy] = {}
        self._families: Dict[int, List[int]] = {}
        self._holders: Set[int] = set()  # what each weight and input will hold when the program ends
        self._missed: Dict[int, str] = {}  # the line of a write that torch would show in this storage
        self._warned: Set[str] = set()

    def track(self, weight_or_input: Value) -> None:
        self._holders.add(weight_or_input.storage)

    def add(self, copy: Copy) -> None:
        source, storage = storage_of(copy.source), storage_of(copy.tensor)
        self._copies[storage] = copy
        self._families[storage] = self._families.setdefault(source, [source])
        self._families[storage].append(storage)
        if source in self._missed:
            self._missed[storage] = self._missed[source]

    def read(self, values: Iterable[Value], location: str) -> None:
        for write in {self._missed[value.storage] for value in values if value.storage in self._missed} - self._warned:
            self._warned.add(write)
            warnings.warn(
                f"{write}: PopTorch hides this in-place change from {location or 'the outputs'}, since the result of"
                " `.detach()` or of a dropout shares no memory with its source there. Use one tensor for both.",
                DiffersFromTorchWarning,
                stacklevel=2,
            )

    def write(self, value: Value, location: str) -> None:
        if value.storage not in self._missed:
            self._move_holder(value.storage, location)
        for storage in self._families.get(value.storage, ()):
            if storage != value.storage:
                self._missed.setdefault(storage, location)

    def _move_holder(self, written: int, location: str) -> None:
        path: List[Copy] = []
        storage = written
        while storage not in self._holders:
            copy = self._copies.get(storage)
            if copy is None or not copy.writes_back:
                return
            path.append(copy)
            storage = storage_of(copy.source)
        self._holders.remove(storage)
        self._holders.add(written)
        for copy in reversed(path):
            copy.location = location
            self.written_back.append(copy)

    def drop_needless(self, nodes: List[Node]) -> None:
        """A copy costs time at every call, and only a later write can tell it from an alias."""
        written: Set[int] = set()
        of_node = {copy.node: copy for copy in self._copies.values()}
        for node in reversed(nodes):
            written.update(value.storage for value in node.writes)
            if node in of_node:
                pair = of_node[node].source, of_node[node].tensor
                same_layout = len({(each.stride(), each.storage_offset()) for each in pair}) == 1
                if same_layout and written.isdisjoint(map(storage_of, pair)):
                    node.op = torch.ops.aten.alias.default

"""The shared memory through which batches travel from the loading process."""

from typing import Any, List, Optional

import torch
from torch import Tensor

from ..structure import custom_parsers, flattenTensorStructure, reconstructTensorStructure


class Ring:
    """A fixed number of slots, each laid out like the first batch (with ``rows`` rows, if given)."""

    def __init__(self, first_batch: Any, slots: int, rows: Optional[int]) -> None:
        self.slots = slots
        self._is_registered = type(first_batch) in custom_parsers
        self._keys = list(first_batch) if isinstance(first_batch, dict) else None
        tensors = self.unpack(first_batch)
        self._buffers = [_allocate(tensor, slots, rows) for tensor in tensors]
        blanks = [torch.empty(0) for _ in tensors]
        self._template: Any
        if self._is_registered or isinstance(first_batch, Tensor):
            self._template = reconstructTensorStructure(first_batch, blanks)
        else:
            self._template = blanks if self._keys is None else dict(zip(self._keys, blanks))

    def unpack(self, batch: Any) -> List[Tensor]:
        if self._is_registered or isinstance(batch, Tensor):
            return flattenTensorStructure(batch)
        if self._keys is not None and batch.keys() != set(self._keys):
            raise ValueError(f"Every batch needs the first one's keys, {self._keys}, but one has {list(batch)}.")
        fields = list(batch) if self._keys is None else [batch[key] for key in self._keys]
        for index, field in enumerate(fields):
            if not isinstance(field, Tensor):
                raise TypeError(
                    f"Item {index} of the batch is not a torch tensor but a {type(field).__name__}. Asynchronous"
                    " loading carries a tensor, a flat sequence or dict of tensors, or a registered type. Flatten the"
                    " batch, or use DataLoaderMode.Sync."
                )
        return fields

    def write(self, slot: int, tensors: List[Tensor], rows: Optional[slice] = None) -> None:
        targets = self._views(slot, rows)
        found, expected = ([tuple(tensor.shape) for tensor in group] for group in (tensors, targets))
        if found != expected:
            raise ValueError(
                f"A batch has shapes {found} where the first one calls for {expected}. Asynchronous loading needs"
                " fixed shapes: pad the samples, and drop or rebatch a short last batch."
            )
        for target, tensor in zip(targets, tensors):
            target.copy_(tensor.detach())

    def read(self, slot: int, rows: Optional[slice]) -> Any:
        """Returns views, not copies: they change when the slot is used again."""
        return reconstructTensorStructure(self._template, self._views(slot, rows))

    def _views(self, slot: int, rows: Optional[slice]) -> List[Tensor]:
        return [buffer[slot] if rows is None else buffer[slot, rows] for buffer in self._buffers]


def _allocate(like: Tensor, slots: int, rows: Optional[int]) -> Tensor:
    shape = like.shape if rows is None else (rows, *like.shape[1:])
    return torch.empty((slots, *shape), dtype=like.dtype).share_memory_()

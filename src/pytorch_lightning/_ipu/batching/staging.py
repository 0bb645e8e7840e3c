"""The memory from which a call takes its large inputs. Each is copied there once, or is lent by the loader."""

from contextlib import nullcontext
from typing import Any, Container, ContextManager, Dict, Hashable, List, Optional

import torch
from torch import Tensor

from ..base.storages import count_users, storage_id
from ..base.tensors import bytes_of, copy_of
from .loans import Loans

_LARGE_BYTES = 2**14  # below that, a copy takes less time than avoiding it
_MOST_BYTES = 2**31  # of one block
_MOST_BLOCKS = 64  # that are kept for one key


class _StagingBlock:
    """A tensor with a row for each micro-batch of a call. The rows are handed out in order."""

    def __init__(self, rows: int, like: Tensor, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            self.memory = torch.empty((rows, *like.shape), dtype=dtype, device="cpu")
        self.used = 0


def is_large(tensor: Tensor) -> bool:
    """Tells whether a tensor is large and plain enough that avoiding a copy of it pays."""
    return bytes_of(tensor) >= _LARGE_BYTES and tensor.is_contiguous() and not tensor.requires_grad


class Staging:
    """Puts the tensors of one key side by side in a block, so that the block is a call's input as it lies.

    Each stage has one. A key names one input of the step. Fresh memory is slow to fill, so a block serves call after
    call, as long as nobody else holds one of its rows.
    """

    def __init__(self) -> None:
        self.rows = 1  #: how many micro-batches wait together
        self._filling: Dict[Hashable, _StagingBlock] = {}  # for each key, the block that this call fills
        self._blocks: Dict[Hashable, List[_StagingBlock]] = {}  # for each key, the blocks that are kept for reuse
        self._own: Container[int] = ()  # the storages of all kept blocks
        self._loans = Loans(self.copy)

    def row(self, key: Hashable, like: Tensor, dtype: torch.dtype) -> Optional[Tensor]:
        """Returns the next free row for this key, or ``None`` if the tensor is better off in a memory of its own."""
        if self.rows == 1 or not is_large(like):
            return None
        block = self._filling.get(key)
        if block is None or block.used == len(block.memory):
            block = self._filling[key] = self._free_block(key, like, dtype)
        block.used += 1
        return block.memory[block.used - 1].data  # `data` gives the row its own count of changes

    def row_for_half(self, position: int, tensor: Tensor) -> Optional[Tensor]:
        """Returns the memory for the float16 copy of a batch's tensor at this position."""
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_cpu
        return self.row((position, tensor.shape), tensor, torch.half) if is_plain else None

    def _free_block(self, key: Hashable, like: Tensor, dtype: torch.dtype) -> _StagingBlock:
        """Returns an empty block for this key. An earlier block is used again if nobody holds a row of it."""
        rows = max(1, min(self.rows, _MOST_BYTES // bytes_of(like)))
        fitting = [block for block in self._blocks.get(key, ()) if len(block.memory) == rows]
        block = next((each for each in fitting if count_users(each.memory) == 1), None)
        if block is None:
            block = _StagingBlock(rows, like, dtype)
        block.used = 0
        # Blocks take turns: Lightning holds a call's last batch into the next call, and a journal holds many calls.
        others = [each for each in fitting if each is not block]
        self._blocks[key] = [block, *others[: _MOST_BLOCKS - 1]]
        self._own = {storage_id(each.memory) for blocks in self._blocks.values() for each in blocks}
        return block

    def copy(self, key: Hashable, tensor: Tensor) -> Tensor:
        """Returns a copy of the tensor, in the key's next row if the tensor is worth one."""
        row = self.row(key, tensor, tensor.dtype)
        return copy_of(tensor) if row is None else row.copy_(tensor)

    def keep(self, store: Dict[Any, Tensor], key: Hashable, tensor: Tensor, is_loader_plain: bool) -> None:
        """Puts the tensor's values at ``store[key]``, where they stay unchanged until the device has run.

        A large tensor is lent if it is alone in its call, or may lie beside the other batches' tensors already. Any
        other is copied. ``is_loader_plain`` tells that fetching a batch changes no earlier one.
        """
        if is_large(tensor) and (self.rows == 1 or tensor.untyped_storage().nbytes() >= 2 * bytes_of(tensor)):
            is_safe = is_loader_plain or self.rows == 1 or storage_id(tensor) in self._own
            if self._loans.lend(store, key, tensor, is_safe):
                return
        store[key] = self.copy(key, tensor)

    def recall_loans(self) -> None:
        """Replaces each lent tensor with a copy.

        Call this before any of the user's Python runs, other than the loader's, since that may change an earlier batch.
        """
        self._loans.recall()

    def watching_loader(self) -> ContextManager:
        """Returns the context within which the loader has to run, so that it cannot change a lent tensor."""
        return self._loans.watching() if self._loans.need_watch else nullcontext()

    def before_call(self, keeps_inputs: bool) -> None:
        """Checks that the lent tensors are unchanged, and copies them if they are needed beyond the call."""
        if keeps_inputs:
            self._loans.recall()
        else:
            self._loans.check()

    def end_call(self) -> None:
        """Forgets the loans, and the blocks that the call has not used."""
        self._loans.settle()
        if self._blocks:
            self._blocks = {key: self._blocks[key] for key in self._filling}
            self._filling = {}

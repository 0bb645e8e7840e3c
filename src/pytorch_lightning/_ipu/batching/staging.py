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


class _Block:
    """Has a row for each micro-batch of a call."""

    def __init__(self, rows: int, like: Tensor, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            self.memory = torch.empty((rows, *like.shape), dtype=dtype, device="cpu")
        self.used = 0


def is_large(tensor: Tensor) -> bool:
    return bytes_of(tensor) >= _LARGE_BYTES and tensor.is_contiguous() and not tensor.requires_grad


class Staging:
    """Puts the tensors of one key side by side, so that they are a call's input as they lie.

    Fresh memory is slow to fill, so a block serves call after call, as long as nobody else holds one of its rows.
    """

    def __init__(self) -> None:
        self.rows = 1  #: how many micro-batches wait together
        self._filling: Dict[Hashable, _Block] = {}
        self._blocks: Dict[Hashable, List[_Block]] = {}
        self._own: Container[int] = ()  # the storages of those
        self._loans = Loans(self.copy)

    def row(self, key: Hashable, like: Tensor, dtype: torch.dtype) -> Optional[Tensor]:
        """Returns the next free row for this key, or ``None`` if the tensor is better off in a memory of its own."""
        if self.rows == 1 or not is_large(like):
            return None
        block = self._filling.get(key)
        if block is None or block.used == len(block.memory):
            block = self._filling[key] = self._free_block(key, like, dtype)
        block.used += 1
        return block.memory[block.used - 1].data  # with a count of changes of its own

    def row_for_half(self, position: int, tensor: Tensor) -> Optional[Tensor]:
        """Returns the memory for the float16 copy of a batch's tensor at this position."""
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_cpu
        return self.row((position, tensor.shape), tensor, torch.half) if is_plain else None

    def _free_block(self, key: Hashable, like: Tensor, dtype: torch.dtype) -> _Block:
        rows = max(1, min(self.rows, _MOST_BYTES // bytes_of(like)))
        fitting = [block for block in self._blocks.get(key, ()) if len(block.memory) == rows]
        block = next((each for each in fitting if count_users(each.memory) == 1), None) or _Block(rows, like, dtype)
        # Lightning holds a call's last batch into the next, so there may be need for two in turn.
        block.used, self._blocks[key] = 0, [block, *(each for each in fitting if each is not block)][:2]
        self._own = {storage_id(each.memory) for blocks in self._blocks.values() for each in blocks}
        return block

    def copy(self, key: Hashable, tensor: Tensor) -> Tensor:
        row = self.row(key, tensor, tensor.dtype)
        return copy_of(tensor) if row is None else row.copy_(tensor)

    def keep(self, store: Dict[Any, Tensor], key: Hashable, tensor: Tensor, is_loader_plain: bool) -> None:
        """Puts the tensor into ``store``, as a loan if it may lie beside the other batches' already, else as a copy."""
        if is_large(tensor) and (self.rows == 1 or tensor.untyped_storage().nbytes() >= 2 * bytes_of(tensor)):
            is_safe = is_loader_plain or self.rows == 1 or storage_id(tensor) in self._own
            if self._loans.lend(store, key, tensor, is_safe):
                return
        store[key] = self.copy(key, tensor)

    def recall_loans(self) -> None:
        """Call this before any of the user's Python but the loader's runs, since that may change an earlier batch."""
        self._loans.recall()

    def watching_loader(self) -> ContextManager:
        return self._loans.watching() if self._loans.need_watch else nullcontext()

    def before_call(self, keeps_inputs: bool) -> None:
        """``keeps_inputs`` tells whether the inputs are needed beyond the call."""
        self._loans.recall() if keeps_inputs else self._loans.check()

    def end_call(self) -> None:
        """Forgets the loans, and the blocks that the call has not used."""
        self._loans.settle()
        if self._blocks:
            self._blocks, self._filling = {key: self._blocks[key] for key in self._filling}, {}

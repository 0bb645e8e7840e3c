"""Uses a batch where it lies, until the device has run. It is copied as soon as anything might change it."""

from contextlib import contextmanager
from typing import Any, Callable, Dict, Hashable, Iterator, List, NamedTuple, Set

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.calls import SHARE_MEMORY_UNSEEN, function_name, tensors_in, written_by
from ..base.modes import in_plain_torch
from ..base.private import DispatchMode, version_of
from ..base.storages import belongs_to_torch_alone, storage_id


class _Loan(NamedTuple):
    store: Dict[Any, Tensor]
    key: Hashable
    version: int  #: of the tensor when it was lent, or -1 if nobody else can reach it


class Loans:
    """A loader that runs the user's Python may fill its memory anew, so that lends only under three conditions.

    Its memory is torch's alone, nobody has written to it during the last call, and the loader's operators are watched.
    """

    def __init__(self, copy: Callable[[Hashable, Tensor], Tensor]) -> None:
        self._copy = copy
        self._loans: List[_Loan] = []
        self._watched: Set[int] = set()  # the storages that the loader can write to
        self._versions: Dict[int, int] = {}  # of the storages that this call's batches have come from
        self._last_versions: Dict[int, int] = {}

    @property
    def need_watch(self) -> bool:
        return bool(self._watched)

    def lend(self, store: Dict[Any, Tensor], key: Hashable, tensor: Tensor, is_safe: bool) -> bool:
        """Tells whether the tensor has been lent. ``is_safe`` tells that the loader has no way to change it."""
        if not (is_safe or self._can_be_watched(tensor)):
            return False
        store[key] = tensor
        self._loans.append(_Loan(store, key, -1 if is_safe else version_of(tensor)))
        return True

    def _can_be_watched(self, tensor: Tensor) -> bool:
        if tensor.is_inference():  # it does not count its changes
            return False
        storage, version = storage_id(tensor), version_of(tensor)
        self._versions.setdefault(storage, version)
        if self._last_versions.get(storage) != version:
            return False
        if storage not in self._watched and not belongs_to_torch_alone(tensor):
            del self._last_versions[storage]
            return False
        self._watched.add(storage)
        return True

    @in_plain_torch
    def recall(self) -> None:
        if self._loans:
            self.check()
            for store, key, _ in self._loans:
                store[key] = self._copy(key, store[key])
            self._loans, self._watched = [], set()

    def check(self) -> None:
        for store, key, version in self._loans if self._watched else ():
            if version >= 0 and version_of(store[key]) != version:
                raise RuntimeError(
                    f"Another thread has written to the memory of a batch of shape {tuple(store[key].shape)} that was"
                    " waiting for the IPU. Have the loader yield a `.clone()` of each batch."
                )

    def settle(self) -> None:
        """The device has run, and needs no loan any more."""
        self._loans, self._watched, self._last_versions, self._versions = [], set(), self._versions, {}

    def before_change(self, tensors: List[Tensor]) -> None:
        if not self._watched.isdisjoint(map(storage_id, tensors)):
            self.recall()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _Operators(self), _Functions(self):
            yield


class _Operators(DispatchMode):
    def __init__(self, loans: Loans) -> None:
        super().__init__()
        self._loans = loans

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._loans.before_change(written_by(op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


class _Functions(TorchFunctionMode):
    def __init__(self, loans: Loans) -> None:
        super().__init__()
        self._loans = loans

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(func)
        if name in SHARE_MEMORY_UNSEEN or name == "data=":
            self._loans.before_change(tensors_in(args))
        return func(*args, **(kwargs or {}))

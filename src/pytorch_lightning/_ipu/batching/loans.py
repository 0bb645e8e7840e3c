"""Lets a waiting step use a batch where it lies, without a copy, until the device has run.

Such a tensor is a *loan*. It is *recalled*, which means copied after all, as soon as anything might change it.
"""

from typing import Any, Callable, Dict, Hashable, List, NamedTuple

from torch import Tensor

from ..base.calls import SHARE_MEMORY_UNSEEN, function_name, tensors_in, written_by
from ..base.modes import in_plain_torch
from ..base.private import version_of
from ..base.storages import addresses_of, belongs_to_torch_alone, storage_id
from ..base.watches import FunctionWatch, OperatorWatch, Watching

_WRITE_UNSEEN = {"apply_", "data=", "map2_", "map_"}


class _Loan(NamedTuple):
    """One lent tensor, which lies at ``store[key]``. Recalling the loan puts a copy there."""

    store: Dict[Any, Tensor]
    key: Hashable
    tensor: Tensor  #: if the store holds another by now, the loan is over
    version: int  #: the tensor's count of changes when it was lent, or -1 if the loader cannot change it


class Loans:
    """The tensors that are lent for the next device call of one stage. The stage's ``Staging`` owns it.

    A loader that runs the user's Python may fill its memory anew. A tensor of such a loader is lent only if its memory
    is torch's alone and nobody has written to it during the last call. From then on, the loader has to run within
    :meth:`watching`.
    """

    def __init__(self, copy: Callable[[Hashable, Tensor], Tensor]) -> None:
        self._copy = copy
        self._loans: List[_Loan] = []
        self._watched: Dict[int, range] = {}  # the addresses of each storage that the loader can write to
        self._versions: Dict[int, int] = {}  # the count of changes of each storage that this call's batches lie in
        self._last_versions: Dict[int, int] = {}  # the same for the previous call

    @property
    def need_watch(self) -> bool:
        """Tells whether the loader could write to a lent tensor."""
        return bool(self._watched)

    def lend(self, store: Dict[Any, Tensor], key: Hashable, tensor: Tensor, is_safe: bool) -> bool:
        """Puts the tensor itself at ``store[key]`` if that is allowed, and tells whether it has done so.

        ``is_safe`` tells that the loader has no way to change the tensor.
        """
        if not (is_safe or self._can_be_watched(tensor)):
            return False
        store[key] = tensor
        self._loans.append(_Loan(store, key, tensor, -1 if is_safe else version_of(tensor)))
        return True

    def _can_be_watched(self, tensor: Tensor) -> bool:
        """Tells whether every write to the tensor would be seen, and if so begins to watch its storage."""
        if tensor.is_inference():  # it does not count its changes
            return False
        storage, version = storage_id(tensor), version_of(tensor)
        self._versions.setdefault(storage, version)
        if self._last_versions.get(storage) != version:
            return False
        if storage not in self._watched:
            if not belongs_to_torch_alone(tensor):
                del self._last_versions[storage]
                return False
            self._watched[storage] = addresses_of(tensor)
        return True

    @in_plain_torch
    def recall(self) -> None:
        """Replaces each lent tensor with a copy."""
        if self._loans:
            self.check()
            for store, key, tensor, _ in self._loans:
                if store.get(key) is tensor:
                    store[key] = self._copy(key, tensor)
            self._loans, self._watched = [], {}

    def check(self) -> None:
        """Raises an error if a lent tensor has been changed behind the watch's back."""
        if not self._watched:
            return
        for store, key, tensor, version in self._loans:
            if version >= 0 and store.get(key) is tensor and version_of(tensor) != version:
                raise RuntimeError(
                    f"Another thread has written to the memory of a batch of shape {tuple(tensor.shape)} that was"
                    " waiting for the IPU. Have the loader yield a `.clone()` of each batch."
                )

    def settle(self) -> None:
        """Forgets all loans, once the device has run."""
        self._loans = []
        self._watched = {}
        self._last_versions, self._versions = self._versions, {}

    def before_change(self, tensors: List[Tensor]) -> None:
        """Recalls all loans if one of these tensors, which are about to change, lies in watched memory.

        That goes by addresses, since DLPack gives the same memory another storage.
        """
        written = list(map(addresses_of, tensors))
        if any(
            own.start < other.stop and other.start < own.stop for own in self._watched.values() for other in written
        ):
            self.recall()

    def watching(self) -> Watching:
        """Returns a context that recalls the loans before any torch call within it can change a lent tensor."""
        return Watching(_LoaderFunctions(self), _LoaderOperators(self))


class _LoaderOperators(OperatorWatch):
    """Tells the loans of each tensor that an operator is about to write to."""

    def __init__(self, loans: Loans) -> None:
        super().__init__()
        self._loans = loans

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._loans.before_change(written_by(op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


class _LoaderFunctions(FunctionWatch):
    """Tells the loans of each tensor that could change without any operator, as after ``.numpy()``."""

    def __init__(self, loans: Loans) -> None:
        super().__init__()
        self._loans = loans

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(func)
        if name in SHARE_MEMORY_UNSEEN or name in _WRITE_UNSEEN:
            self._loans.before_change(tensors_in(args))
        return func(*args, **(kwargs or {}))

"""Lets the large gradients and optimizer state of a whole step share their memory with their mirrors."""

from typing import Dict, Hashable, Iterable, Optional

import torch
from torch import Tensor

from ..base.private import without_subclasses
from ..base.storages import belongs_to_torch_alone, count_users
from ..base.tensors import bytes_of, digest_of

_LEAST_BYTES = 2**20


class SharedMirrors:
    """The mirrors whose memory is also their tensor's. With AdamW, that saves three copies of the weights.

    An edit then changes the mirror at once, and shows only in its digest. That is slower than a comparison, so small
    tensors keep a memory of their own. ``Weights`` has one such object.
    """

    def __init__(self) -> None:
        #: By each mirror's name, the digest of its last known values.
        self._digests: Dict[str, Hashable] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._digests

    def join(self, name: str, tensor: Tensor, mirror: Optional[Tensor] = None) -> Optional[Tensor]:
        """Returns the mirror that now shares the tensor's memory, or ``None`` if the tensor is small or has views.

        That is a new one, unless ``mirror`` is given, which has the tensor's values.
        """
        is_plain = tensor.is_contiguous() and not (tensor.is_inference() or tensor.storage_offset())
        if bytes_of(tensor) < _LEAST_BYTES or not is_plain or count_users(tensor) > 1:
            return None
        if mirror is None and not belongs_to_torch_alone(tensor):
            return None
        mirror = tensor.data if mirror is None else mirror
        # The tensor gets a storage object of its own, so that the executors' tensors do not count as views of it.
        tensor.data = torch.from_dlpack(mirror.view(-1)).view(mirror.shape)
        self._digests[name] = digest_of(mirror)
        return mirror

    def part(self, name: str, tensor: Tensor, mirror: Tensor) -> bool:
        """Moves the tensor out again, and tells whether the mirror is free now. A view would stay in it."""
        if self._digests.pop(name, None) is None:
            return True
        with without_subclasses():
            is_alone = tensor.data_ptr() == mirror.data_ptr() and count_users(tensor) == 1
            if is_alone:
                tensor.data = mirror.clone()
        return is_alone

    def note_values(self, names: Iterable[str], mirrors: Dict[str, Tensor]) -> None:
        """Takes the present values of these mirrors as the known ones."""
        self._digests.update({name: digest_of(mirrors[name]) for name in names if name in self})

    def was_edited(self, name: str, mirror: Tensor) -> bool:
        return name in self and digest_of(mirror) != self._digests[name]

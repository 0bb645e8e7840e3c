"""The optimizer state that a push sends along with the weights. It moves only when the host reads or writes it."""

import math
from typing import Dict, NamedTuple, Optional

import torch
from torch import Tensor

from .dtypes import is_large
from .heap import allocate, free


class _Saved(NamedTuple):
    tensor: Tensor
    version: Optional[int] = None  #: torch's count of changes, if the tensor is the host's


class StateUpload:
    """It is as large as the state, so it copies only what is neither zero nor in a large tensor of the host's."""

    def __init__(self, variables: Dict[str, Tensor]) -> None:
        self._variables = variables
        self._on_host: Dict[str, Tensor] = {}  # what the last read has given, or the last write has taken
        self._saved: Optional[Dict[str, _Saved]] = None  # ``None`` while it equals the state
        self.is_state_dropped = False

    def note_transfer(self, on_host: Dict[str, Tensor]) -> None:
        self._on_host, self._saved = dict(on_host), None

    def before_update(self) -> None:
        if self._saved is None:
            self._saved = {name: _save(tensor, self._on_host.get(name)) for name, tensor in self._variables.items()}

    def drop_state(self) -> None:
        """Frees the state, which the next ``restore`` brings back to the upload in any case."""
        self.before_update()
        free(self._variables.values())
        self.is_state_dropped = True

    def restore(self) -> None:
        """Where the host has changed its tensor since, the values are lost. They become NaN, until it writes them."""
        allocate(self._variables.values())
        for name, (tensor, version) in (self._saved or {}).items():
            if version is None or version == tensor._version:
                self._variables[name].copy_(tensor)
            else:
                self._variables[name].fill_(math.nan)
        self._saved, self.is_state_dropped = None, False


def _save(variable: Tensor, on_host: Optional[Tensor]) -> _Saved:
    if on_host is not None and is_large(variable) and not on_host.is_inference() and torch.equal(on_host, variable):
        return _Saved(on_host, on_host._version)
    return _Saved(variable.clone() if variable.any() else variable.new_zeros(()))

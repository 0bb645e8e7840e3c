"""Makes a change to one tensor show in all that share its memory in torch. On the IPU none do."""

from dataclasses import dataclass
from typing import Any, Callable, Dict, Optional

import torch
from torch import Tensor

from . import windows
from .calls import tensors_in
from .windows import Window

#: Their results may be views of their first argument.
VIEW_FUNCTIONS = {
    "H", "T", "__getitem__", "broadcast_to", "chunk", "contiguous", "data", "detach", "diagonal", "dsplit", "expand",
    "expand_as", "flatten", "hsplit", "mT", "moveaxis", "movedim", "narrow", "permute", "ravel", "reshape",
    "reshape_as", "select", "split", "split_with_sizes", "squeeze", "swapaxes", "swapdims", "t", "tensor_split",
    "transpose", "unbind", "unflatten", "unfold", "unsqueeze", "view", "view_as", "vsplit",
}  # fmt: skip


@dataclass(eq=False)
class _Memory:
    """What the step holds as one tensor."""

    handle: Tensor
    value: Tensor  #: what PopTorch is given in its place
    source: Optional["_Memory"] = None
    derive: Optional[Callable[[Tensor], Tensor]] = None  #: makes it from its source
    writes: int = 0  #: to its root, when ``value`` was last made
    twin: Optional[Tensor] = None  #: on the meta device, with the strides that torch would give it

    def root(self) -> "_Memory":
        return self if self.source is None else self.source.root()

    def find_twin(self) -> Tensor:
        """Also finds out whether it is a view at all: ``reshape`` and ``contiguous`` may copy."""
        if self.twin is None and self.source is not None and self.derive is not None:
            parent = self.source.find_twin()
            twin = self.derive(parent)
            if twin.untyped_storage()._cdata == parent.untyped_storage()._cdata:
                self.twin = twin
            else:
                self.source = None
        if self.twin is None:
            self.twin = torch.empty(self.handle.shape, dtype=self.handle.dtype, device="meta")
        return self.twin


class Views:
    """A view is made again from its source when it is used after a write."""

    def __init__(self) -> None:
        self._memories: Dict[int, _Memory] = {}

    def _memory(self, tensor: Tensor) -> _Memory:
        return self._memories.setdefault(id(tensor), _Memory(tensor, tensor))

    def derive(self, source: Tensor, make: Callable[[Tensor], Any]) -> Any:
        """``make(source)``, which gives one tensor or several that may be views."""
        parent = self._memory(source)
        value = self._current(parent)
        result = make(value)
        if result is value:  # as from `contiguous`, since every IPU tensor is
            result = value.view(value.shape)
        for position, view in enumerate(tensors_in(result)):
            again: Callable = lambda tensor, position=position: tensors_in(make(tensor))[position]
            self._memories[id(view)] = _Memory(view, view, parent, again, parent.root().writes)
        return result

    def read(self, tensor: Tensor) -> Tensor:
        memory = self._memories.get(id(tensor))
        return tensor if memory is None else self._current(memory)

    def _current(self, memory: _Memory) -> Tensor:
        if memory.source is not None and memory.writes != memory.root().writes:
            memory.find_twin()
            if memory.source is not None and memory.derive is not None:
                with torch.enable_grad():
                    memory.value = memory.derive(self._current(memory.source))
            memory.writes = memory.root().writes
        return memory.value

    def root(self, tensor: Tensor) -> Tensor:
        memory = self._memory(tensor)
        memory.find_twin()
        return memory.root().handle

    def write(self, tensor: Tensor, change: Callable[[Tensor], Any]) -> None:
        """``change`` works in place, on a tensor that PopTorch knows for no view."""
        memory = self._memory(tensor)
        twin, root = memory.find_twin(), memory.root()
        if memory is root and root.derive is None:
            change(root.value)
        else:
            value = self._current(memory).clone()
            change(value)
            if memory is not root:
                value = windows.replaced(root.value, Window.of(twin), value)
            if root.derive is None:
                root.value.copy_(value)
            else:
                root.value = value
        root.writes += 1

"""Keeps the views of a memory up to date. The graph has no views, so each is read anew after a write."""

from typing import Any, Callable, Collection, Dict, List, Optional, Tuple

from torch import Tensor

from ...base.private import base_of
from ..graph import Call, TensorMetadata, Value
from ..stand_ins import Alias, Handle, Link, Memory
from ..step import Step
from ..windows import read_window, window_of
from .histories import HistoryTracker


class ViewTracker(HistoryTracker):
    """Finds the present value of a handle from the present value of its memory."""

    step: Step  #: the running step
    #: The weights that PopART has yet to change, although the step has called the optimizer already.
    outdated: Collection[str]
    #: Switches from PopART's update to a whole step. It takes the reason.
    take_over_update: Optional[Callable[[str], Any]]
    #: The aliases of real tensors, by the identity of the tensor.
    _aliases: Dict[int, Tuple[Tensor, Alias]]

    def current(self, handle: Handle) -> Value:
        """Returns the handle's value, after all writes to its memory so far."""
        memory = handle.memory
        if memory is None:
            return handle.value
        self._before_use(memory.weight)
        if memory.link is not None:
            self._follow_link(memory)
        if memory.value is not handle.base:
            whole = memory.value if handle.alias is None else self._seen_through(handle.alias, memory)
            form = handle.value.form._replace(requires_grad=whole.form.requires_grad)
            if form != whole.form:
                windows = window_of(whole.form, whole.form), window_of(form, whole.form)
                whole = self.derive(read_window, [whole], form, *windows)
            handle.value, handle.base = whole, memory.value
        return handle.value

    def _before_use(self, name: Optional[str]) -> None:
        """Switches to a whole step if the step uses a weight that PopART has yet to update."""
        if name in self.outdated and self.take_over_update is not None:
            self.take_over_update(f"`{name}` is used after `optimizer.step()`")

    def _seen_through(self, alias: Alias, memory: Memory) -> Value:
        """Returns a value that equals the memory's, and has the history of the alias."""
        if alias.history is None:
            return self._detached(memory.value)
        if alias.seen is not memory.value:
            alias.history, alias.seen = self._with_history_of(alias.history, memory.value), memory.value
        return alias.history

    def _follow_link(self, memory: Memory) -> None:
        """Takes a linked copy anew if its source has been written to."""
        link: Link = memory.link  # type: ignore[assignment]
        source, old = self.current(link.source), memory.value
        if source is link.seen:
            return
        memory.link = link._replace(seen=source)
        if link.positions is None:
            self._note_overwritten(memory)
            memory.value = self._with_history_of(old, self._placed(source, old.form))
        else:
            form = old.form._replace(requires_grad=source.form.requires_grad)
            memory.value = self.derive(read_selection, [source, link.positions], form, link.dim)

    def _handle_into(self, memory: Memory, tensor: Tensor, alias: Optional[Alias] = None) -> Handle:
        """Returns a handle for the place in ``memory`` that the real ``tensor`` has in its own storage."""
        place = Value(memory.value.node, TensorMetadata.of(tensor, int(tensor.storage_offset())))
        handle = Handle(self.step, place, memory, alias)
        handle.base = None  # so that `current` reads the view
        self.current(handle)
        return handle

    def _leaf_handle(self, handle: Handle, owner: Tensor) -> Handle:
        """Returns a handle for the same place in the same memory, at which the history begins."""
        leaf, memory = self._as_leaf(handle.value, owner), handle.memory
        if memory is None or leaf.form.span < leaf.form.size:  # torch refuses to write to an expanded tensor
            return Handle(self.step, leaf)
        alias = Alias(handle.alias is not None and handle.alias.has_own_version)
        if owner.requires_grad:
            alias.history, alias.seen = self._written(self._detached(memory.value), leaf.form, leaf), memory.value
        return Handle(self.step, leaf, memory, alias)

    def _alias_of(self, root: Tensor) -> Alias:
        """Returns the alias of a real tensor.

        Such a tensor does not tell whether ``detach`` or ``.data`` has made it, so the latter is assumed.
        """
        return self._aliases.setdefault(id(root), (root, Alias(has_own_version=True)))[1]

    def _aliased(self, handle: Handle, has_own_version: bool) -> Handle:
        """Returns a handle for the same place in the same memory, without a history."""
        return Handle(self.step, self._detached(handle.value), handle.memory, Alias(has_own_version))


def root_of(tensor: Tensor) -> Tensor:
    """Returns the tensor that ``tensor`` is a view of, or else the tensor itself."""
    base = base_of(tensor)
    return tensor if base is None else base


def shares_memory(node: Call, operand: int) -> List[Value]:
    """Returns the results of the node that, in torch, are views of the operand at this position."""
    if node.func in (read_window, read_selection):
        return node.results if operand == 0 else []
    return [node.results[result] for result, source in node.sources.items() if source == operand]


def read_selection(tensor: Tensor, index: Tensor, dim: int) -> Tensor:
    return tensor.index_select(dim, index)


def replace_selection(tensor: Tensor, index: Tensor, part: Tensor, dim: int) -> Tensor:
    """Returns a copy of ``tensor`` with ``part`` in the place that :func:`read_selection` reads."""
    shape = [-1 if axis == dim else 1 for axis in range(part.dim())]
    return tensor.scatter(dim, index.view(shape).expand_as(part), part)

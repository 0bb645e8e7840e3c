"""Enters our modes so that the user's own modes still work, and so that Ctrl-C leaves none of ours behind."""

from contextlib import contextmanager
from typing import Any, Callable, Iterator, List, NamedTuple

from torch.overrides import TorchFunctionMode

from . import private
from .errors import is_users_class
from .modes import plain_torch


class FunctionWatch(TorchFunctionMode):
    """The base class of the function modes that :class:`Watching` enters."""


class OperatorWatch(private.DispatchMode):
    """The base class of the dispatch modes that :class:`Watching` enters."""


class _ModeStack(NamedTuple):
    """One of the two stacks on which torch keeps the current modes."""

    length: Callable[[], int]
    push: Callable[[Any], None]
    pop: Callable[[], Any]

    def take_all(self) -> List[Any]:
        """Empties the stack, and returns its modes with the innermost last."""
        return [self.pop() for _ in range(self.length())][::-1]

    def extend(self, modes: List[Any]) -> None:
        for mode in modes:
            self.push(mode)

    def leave(self, ours: Any) -> None:
        """Takes one of our modes off the stack, but not a mode that the user's code has entered and left open."""
        innermost = self.pop()
        if innermost is ours:
            return
        outer = self.take_all()
        # If ours is gone, the user's code has left a mode of its own, and torch has taken ours off in its place.
        self.extend([*(mode for mode in outer if mode is not ours), innermost] if ours in outer else outer)


_FUNCTIONS = _ModeStack(private.count_function_modes, private.push_function_mode, private.pop_function_mode)
_OPERATORS = _ModeStack(private.count_dispatch_modes, private.push_dispatch_mode, private.pop_dispatch_mode)


class Watching:
    """A context in which two watches see torch's calls. Use it within :func:`leaving_no_watch`.

    Signals are not held in the code that it watches, so Ctrl-C may keep ``__exit__`` from running. That is why this is
    no generator, which would take some other mode off the stack whenever it is collected.
    """

    def __init__(self, functions: FunctionWatch, operators: OperatorWatch) -> None:
        self._functions, self._operators = functions, operators

    def __enter__(self) -> None:
        _OPERATORS.push(self._operators)
        _FUNCTIONS.push(self._functions)

    def __exit__(self, *exception: Any) -> None:
        _FUNCTIONS.leave(self._functions)
        _OPERATORS.leave(self._operators)


@contextmanager
def beneath_users_modes(mode: TorchFunctionMode) -> Iterator[None]:
    """Enters a function mode so that the user's open modes see each call before it does. Hold signals around it.

    A mode that does not pass all calls on would otherwise hide those calls from the user's modes.
    """
    modes = _FUNCTIONS.take_all()
    position = next((index for index, each in enumerate(modes) if is_users_class(type(each))), len(modes))
    _FUNCTIONS.extend([*modes[:position], mode, *modes[position:]])
    try:
        yield
    finally:
        _FUNCTIONS.leave(mode)


@contextmanager
def users_modes_alone() -> Iterator[None]:
    """Switches off all current modes but the user's function modes, for the length of the block."""
    users = [mode for mode in private.function_modes() if is_users_class(type(mode))]
    with plain_torch():
        _FUNCTIONS.extend(users)
        try:
            yield
        finally:
            _FUNCTIONS.take_all()


@contextmanager
def leaving_no_watch() -> Iterator[None]:
    """Removes, at the end of the block, each watch that was entered within it and has not been left."""
    outer = [*private.function_modes(), *private.dispatch_modes()]
    try:
        yield
    finally:
        for stack, kind in ((_FUNCTIONS, FunctionWatch), (_OPERATORS, OperatorWatch)):
            stack.extend([mode for mode in stack.take_all() if mode in outer or not isinstance(mode, kind)])

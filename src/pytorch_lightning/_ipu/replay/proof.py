"""Watches a call's Python run, instruction by instruction, and proves that it would do the same again.

The ``Footprint`` gets a guard for all that the call can have read of older objects. If those guards still hold when the
call has ended, it has led from a state to the same state. So in that state it does the same each time, and may be
skipped. What it does with tensors is not the proof's business: the tape sees that, and a replay repeats it.
"""

import abc
import contextvars
import functools
import gc
import inspect
import sys
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, Callable, Dict, List, Optional, Tuple

import torch
from torch import nn

from ..base import cpython, private
from ..base.cpython import MISSING, peek
from ..base.trust import TRANSPARENT_CODE, TRUSTED_CODE
from ..tape.recorder import active
from . import knowledge
from .batch_index import IndexFollower
from .footprint import Footprint
from .guards import Guard, ask
from .instructions import CALLS, Instruction, instructions_of
from .knowledge import Unproven

_ON_ATTRIBUTES = ("DELETE_ATTR", "IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_ON_GLOBALS = ("DELETE_GLOBAL", "LOAD_GLOBAL", "STORE_GLOBAL")
_UNFOLLOWED = (
    "DELETE_NAME", "IMPORT_STAR", "LOAD_BUILD_CLASS", "LOAD_CLASSDEREF", "LOAD_NAME", "MATCH_CLASS", "PRINT_EXPR",
    "STORE_NAME",
)  # fmt: skip


def can_prove() -> bool:
    """Tells whether a proof can run now.

    It cannot while a debugger or a measure of coverage has the trace function, since those want to see each line run.
    """
    return sys.gettrace() is None and cpython.is_supported()


class Proof:
    """Watches one call through ``sys.settrace``, and tells a ``Footprint`` of each way to an older object.

    A ``Recording`` makes it, and runs it once. It never raises an exception into the code that it watches: after a
    failure it stops watching, and the call goes on.
    """

    def __init__(self, footprint: Footprint, fail: Callable[[str], Any]) -> None:
        """Prepares a proof. ``fail`` is called with the reason, at the moment at which the proof fails."""
        self.footprint = footprint
        self.index = IndexFollower()
        self._fail = fail
        self._is_over = False
        self._unwatched: Optional[FrameType] = None  # until this frame goes on or ends, nothing is watched
        # The frames that are about to get an older object from C code, and the call that would give it again.
        self._awaited: Dict[FrameType, Optional[functools.partial]] = {}
        self._handlers: Dict[str, Callable[[FrameType, Instruction], None]] = {
            **dict.fromkeys(_ON_ATTRIBUTES, self._on_attribute),
            **dict.fromkeys(_ON_GLOBALS, self._on_global),
            **dict.fromkeys(_UNFOLLOWED, self._on_unfollowed),
            **dict.fromkeys(CALLS, self._on_call),
            "IMPORT_NAME": self._on_import,
            "LOAD_FAST": self._on_load,
        }

    def run(self, function: Callable, args: Any, kwargs: Any) -> Any:
        """Calls the function while watching it, and returns its result whether or not the proof succeeds."""
        self.attempt(self.footprint.admit, function)
        self.footprint.guard(ask, abc.get_cache_token)  # it moves when a class is registered with an abstract one
        was_collecting = gc.isenabled()
        gc.disable()  # or the finalizers of other people's garbage would run as parts of the call
        if not self._is_over:
            sys.settrace(self._on_frame)
        try:
            return function(*args, **kwargs)
        finally:
            self.stop()
            # Frames and cycles would keep stand-ins alive, and the device would be asked for their values.
            self.index = IndexFollower()
            self._awaited = {}
            self._unwatched = None
            self._handlers = {}
            self._fail = lambda reason: None
            if was_collecting:
                gc.enable()

    def stop(self) -> None:
        self._is_over = True
        if sys.gettrace() == self._on_frame:  # a breakpoint may have put its own there
            sys.settrace(None)

    def attempt(self, action: Callable, *args: Any) -> None:
        """Runs one action of the proof, and turns any exception from it into a failure of the proof."""
        try:
            action(*args)
        except Exception as error:
            self.stop()
            self._fail(str(error) if type(error) is Unproven else f"the proof has met {error!r}")

    # The events of the trace

    def _on_frame(self, frame: FrameType, event: str, _: Any) -> Any:
        """Decides whether to watch a function that begins. This is the global trace function."""
        code = frame.f_code
        if self._unwatched is not None or self._is_over or code is _STOP:
            return None
        frame.f_trace_lines = False
        is_trusted = code in TRUSTED_CODE or code in _SUMMARIES
        self.attempt(self.index.enter, frame, not is_trusted and code not in TRANSPARENT_CODE)
        if code in TRANSPARENT_CODE:
            return None
        if is_trusted:
            self.attempt(_SUMMARIES.get(code, _reads_nothing), frame, self.footprint)
            self._unwatched = frame
            return self._on_trusted_event
        self.attempt(self.footprint.enter, code)
        frame.f_trace_opcodes = True
        return self._on_event

    def _on_trusted_event(self, frame: FrameType, event: str, result: Any) -> Any:
        """Waits for the end of a function that is not watched. This is its frame's trace function."""
        if event == "return":
            self._unwatched = None
            if frame.f_code is _ACTIVE_RECORDER:
                self.attempt(self.footprint.admit, result)
        return self._on_trusted_event

    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        """Hands each instruction to its handler before it runs. This is the trace function of a watched frame."""
        self._unwatched = None
        if self._is_over:
            return None
        if event == "opcode":
            if frame in self._awaited:
                self.attempt(self._take_result, frame)
            instruction = instructions_of(frame.f_code)[frame.f_lasti]
            handler = self._handlers.get(instruction.name)
            if handler is not None:
                self.attempt(handler, frame, instruction)
        else:
            self._awaited.pop(frame, None)
            if event == "return":
                self.index.leave(frame)
        return self._on_event

    def _take_result(self, frame: FrameType) -> None:
        """Admits the older object that the previous instruction has left on top of the stack."""
        again = self._awaited.pop(frame)
        (result,) = peek(frame, 1)
        self.footprint.admit(result)
        if again is not None:
            self.footprint.guards.append(Guard(ask, (again,), result, None))

    # Instructions

    def _on_unfollowed(self, frame: FrameType, instruction: Instruction) -> None:
        raise Unproven("it defines a class, matches a pattern or evaluates text")

    def _on_load(self, frame: FrameType, instruction: Instruction) -> None:
        if self.index.is_in(frame):
            self.index.on_load(frame, instruction)

    def _on_global(self, frame: FrameType, instruction: Instruction) -> None:
        if self.footprint.use_entry(frame.f_globals, instruction.argument) is MISSING:
            self.footprint.use_entry(frame.f_builtins, instruction.argument)

    def _on_attribute(self, frame: FrameType, instruction: Instruction) -> None:
        is_write = instruction.name.startswith(("STORE", "DELETE"))
        self.footprint.use_attribute(peek(frame, 1)[0], instruction.argument, is_write)

    def _on_import(self, frame: FrameType, instruction: Instruction) -> None:
        self.footprint.guard(dict.get, sys.modules, instruction.argument, MISSING)
        self._unwatched = frame  # the import machinery's own Python is no part of the call
        self._awaited[frame] = None

    def _on_call(self, frame: FrameType, instruction: Instruction) -> None:
        callee, args, keywords = _call_on_stack(frame, instruction)
        if type(callee) is MethodType:
            args, callee = [callee.__self__, *args], callee.__func__
        self.index.on_call(frame, instruction, callee, args, keywords)
        if type(callee) is FunctionType:
            return
        if any(map(knowledge.must_be_called_in_sight, args)):
            raise Unproven("it hands on a function that reads by name")
        if issubclass(type(callee), type) and not knowledge.can_be_made(callee):
            raise Unproven(f"it makes a `{callee.__name__}`")
        if type(callee) is knowledge.CACHED_FUNCTION:
            self.footprint.guard(_count_misses, callee)
            split = len(args) - len(keywords)
            self._awaited[frame] = functools.partial(callee, *args[:split], **dict(zip(keywords, args[split:])))
        elif knowledge.must_be_called_in_sight(callee):
            owner = getattr(callee, "__self__", None)
            if knowledge.is_bound_to_instance(owner):
                args = [owner, *args]
            self._on_reading_call(frame, callee, args)

    def _on_reading_call(self, frame: FrameType, callee: Any, args: List[Any]) -> None:
        """Guards what a C function such as ``getattr`` or ``vars`` is about to read with these arguments."""
        footprint, name = self.footprint, callee.__name__
        if callee is vars:
            footprint.use_attribute(args[0], "__dict__")
        elif name in knowledge.BY_NAME:
            footprint.use_attribute(args[0], args[1], is_write="set" in name or "del" in name)
        elif args and type(args[0]) is contextvars.ContextVar:
            footprint.admit(footprint.guard(contextvars.ContextVar.get, args[0], MISSING))
            if name == "get" and args[0].get(MISSING) is MISSING:  # it gives its default
                self._awaited[frame] = None
        elif all(type(each) in knowledge.ATOMS for each in args):
            footprint.guard(ask, functools.partial(callee, *args), key=(callee, *args))
        else:
            raise Unproven(f"it calls `{name}`")


def _call_on_stack(frame: FrameType, instruction: Instruction) -> Tuple[Any, List[Any], Tuple[str, ...]]:
    """Returns the callee of the call that is about to run, all its arguments, and its keywords.

    The values of the keywords are the last of the arguments.
    """
    name, count = instruction.name, instruction.argument
    if name != "CALL_FUNCTION_EX":
        # All but `CALL_FUNCTION` have one more item on the stack: the keywords, or a slot for a method's `self`.
        items = peek(frame, count + (1 if name == "CALL_FUNCTION" else 2))
        keywords = items.pop() if name == "CALL_FUNCTION_KW" else instruction.keywords
        callee, *args = items[1:] if items[0] is MISSING else items
        return callee, args, keywords
    if count & 1:  # the call has `**kwargs` as well as `*args`
        callee, spread, named = peek(frame, 3)
    else:
        callee, spread = peek(frame, 2)
        named = {}
    if type(spread) in (list, tuple, torch.Size) and type(named) is dict:
        return callee, [*spread, *named.values()], tuple(named)
    function = callee.__func__ if type(callee) is MethodType else callee
    if type(function) is not FunctionType and not issubclass(type(callee), nn.Module):
        raise Unproven("it spreads an iterator into C code")
    return (callee if type(function) is FunctionType else None), [], ()


def _count_misses(cached: Any) -> str:
    """Returns a text that stays the same for as long as a cached function keeps the entries that it has."""
    info = cached.cache_info()
    return f"{info.misses} misses, {info.currsize} entries"


# Watching these functions would admit far more than they read. So each has a summary of what it does read.


def _reads_nothing(frame: FrameType, footprint: Footprint) -> None:
    """Summarizes a function that only leads to the tape, and so needs no guard."""


def _reads_from_module(frame: FrameType, footprint: Footprint) -> None:
    """Summarizes ``Module.__getattr__``, which looks among the parameters, buffers and submodules."""
    module, name = frame.f_locals["self"], frame.f_locals["name"]
    if id(module) in footprint.objects:
        own = footprint.dictionary_of(module)
        for store in private.MODULE_STORES:
            footprint.guard(dict.get, own, store, MISSING)
            if footprint.use_entry(own[store], name) is not MISSING:
                break


def _reads_signature(frame: FrameType, footprint: Footprint) -> None:
    """Summarizes ``inspect.signature``, which reads a few attributes of a function and of those that it wraps."""
    function = frame.f_locals["obj"]
    function = function.__func__ if type(function) is MethodType else function
    while function is not None:
        if type(function) is not FunctionType:
            raise Unproven("it takes the signature of an object")
        for name in ("__annotations__", "__code__", "__defaults__", "__kwdefaults__", "__signature__", "__wrapped__"):
            footprint.use_attribute(function, name)
        function = vars(function).get("__wrapped__")


def _calls_operator(frame: FrameType, footprint: Footprint) -> None:
    """Summarizes the call of an operator. Only those of ATen and PopTorch are known to have no hidden state."""
    operator = next(each for each in frame.f_locals.values() if isinstance(each, _OPERATORS))
    if not str(operator).startswith(("aten.", "poptorch.")):
        raise Unproven(f"it calls the operator `{operator}`")


_OPERATORS = private.OpOverload, private.OpOverloadPacket
_SUMMARIES: Dict[CodeType, Callable[[FrameType, Footprint], None]] = {
    inspect.signature.__code__: _reads_signature,
    nn.Module.__getattr__.__code__: _reads_from_module,
    torch.overrides.handle_torch_function.__code__: _reads_nothing,
    **{kind.__call__.__code__: _calls_operator for kind in _OPERATORS},
}
_ACTIVE_RECORDER = active.__code__
_STOP = Proof.stop.__code__

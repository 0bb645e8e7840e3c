"""The part of PopDist that decides who takes part in a device program. PopRun's variables describe the instances."""

import os
from contextvars import ContextVar
from typing import Any, Callable, FrozenSet, Iterable, Optional

from .device.pool import integer_variable
from .errors import Error

_instances: ContextVar[Optional[FrozenSet[int]]] = ContextVar("instances", default=None)
_is_initialized = False


def isPopdistEnvSet() -> bool:
    return "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


def getNumInstances() -> int:
    return integer_variable("POPDIST_NUM_TOTAL_REPLICAS", 1) // integer_variable("POPDIST_NUM_LOCAL_REPLICAS", 1)


def getInstanceIndex() -> int:
    return integer_variable("POPDIST_REPLICA_INDEX_OFFSET", 0) // integer_variable("POPDIST_NUM_LOCAL_REPLICAS", 1)


def init() -> None:
    global _is_initialized
    _is_initialized = True


def execute_on_instances(instances: Iterable[int], function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Only these instances call ``function``, and its device programs wait for no other."""
    if getInstanceIndex() not in instances:
        return None
    token = _instances.set(frozenset(instances))
    try:
        return function(*args, **kwargs)
    finally:
        _instances.reset(token)


def _check_run(what: str, is_alone: bool) -> None:
    if not isPopdistEnvSet() or getNumInstances() == 1:
        return
    if not _is_initialized:
        raise Error(f"Under PopRun {what} needs PopDist's backend. Call `popdist.init()` first.")
    if is_alone and _instances.get() != {getInstanceIndex()}:
        raise Error(
            f"Under PopRun {what} waits for all instances, even with `Options.Distributed.disable()`. Make the call"
            " through `popdist.execute_on_instances({popdist.getInstanceIndex()}, ...)`."
        )

"""Lets one instance use its IPUs alone under PopRun, where PopART would wait for all, whatever the options say."""

import inspect
import os
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, Callable, List


def is_under_poprun() -> bool:
    return "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


@lru_cache(maxsize=None)
def started_popdist() -> Any:
    """Returns ``popdist`` with its backend started, which neither PopRun nor PopTorch does.

    The first call waits for all instances.
    """
    popdist = import_module("popdist")
    popdist.init()
    return popdist


def _alone(function: Callable, *args: Any) -> Any:
    """Calls ``function`` so that its device programs wait for no other instance."""
    popdist, results = started_popdist(), []
    popdist.execute_on_instances({popdist.getInstanceIndex()}, lambda: results.append(function(*args)))
    return results[0]


class LoneExecutor:
    """Stands in for an executor that this instance uses by itself, as for evaluation."""

    def __init__(self, executor: Any) -> None:
        self._executor = executor

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_executor"), name)
        return partial(_alone, found) if inspect.ismethod(found) else found

    def __call__(self, *inputs: Any) -> Any:
        return _alone(self._executor, *inputs)

    @property
    def rng_state(self) -> List[int]:
        return _alone(getattr, self._executor, "rng_state")

    @rng_state.setter
    def rng_state(self, state: List[int]) -> None:
        _alone(setattr, self._executor, "rng_state", state)

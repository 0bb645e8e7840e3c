"""``static_graph=True``: the user's word that a step does the same for every batch, and the checks of that word."""

from typing import Any, List, Optional

from ...utilities.exceptions import MisconfigurationException
from ..base.calls import find
from ..base.tensors import is_same
from ..tape.graph import Value, ancestors
from .region import Region


class StaticGraphPromise:
    """The user's promise that one step method always does the same, which allows a replay without a proof.

    As a check, the Python still runs at steps 1, 2, 4, 8 and so on, and at the start of each pass over a loader. The
    ``Replayer`` then has the new region compared with the earlier one.
    """

    def __init__(self, step_name: str) -> None:
        self._step_name = step_name
        self._steps = 0  # how many have begun, which is also the number of the current one
        self._first_of_pass = 1

    def begin_pass(self) -> None:
        self._first_of_pass = self._steps + 1

    def begin_step(self) -> None:
        self._steps += 1

    @property
    def is_check_due(self) -> bool:
        """Tells whether the current step's Python has to run."""
        return self._is_checked(self._steps)

    @property
    def is_next_step_checked(self) -> bool:
        return self._is_checked(self._steps + 1)

    def _is_checked(self, step: int) -> bool:
        is_power_of_two = step & (step - 1) == 0
        return is_power_of_two or step == self._first_of_pass

    def compare(self, earlier: Region, later: Region) -> None:
        """Raises an error for the user if two recordings of the step differ."""
        difference = _difference(earlier, later)
        if difference is not None:
            raise MisconfigurationException(
                f"`static_graph=True` promises that `{self._step_name}` does the same for every batch. But in step"
                f" {self._steps}, {difference}, and the steps since the last check may have been wrong. Leave"
                " `static_graph` out: the Python is then skipped only where that is proven to be safe."
            )


def _values_of(region: Region) -> List[Any]:
    """Returns the values of the graph that leave a region: in its result, logs, metric calls and weights."""
    change = region.change
    waiting = find([change.logs, [effect.arguments for effect in change.effects]], Value)
    return [*region.result_values, *waiting, *(value for value, _ in change.states.values())]


def _logged_constants(region: Region) -> List[Any]:
    """Returns the name of each log, with its number, the identity of its metric, or ``None`` for a tensor."""
    constants: List[Any] = []
    for log in region.change.logs:
        if isinstance(log.value, Value):
            constants.append((log.name, None))
        elif callable(log.value):  # a metric, whose `==` would build another metric
            constants.append((log.name, id(log.value)))
        else:
            constants.append((log.name, log.value))
    return constants


def _difference(earlier: Region, later: Region) -> Optional[str]:
    """Returns a clause that says how two recordings differ, or ``None`` if they do not."""
    if _values_of(earlier) != _values_of(later):
        new = sorted({*ancestors(_values_of(later))} - {*ancestors(_values_of(earlier))}, key=lambda node: node.order)
        return f"it takes another path at {new[0].line}" if new else "it takes another path"
    for value, number in later.change.numbers.items():
        if earlier.change.numbers.get(value, number) != number:
            return f"a number at {value.node.line} has changed"
    if _logged_constants(earlier) != _logged_constants(later):
        return "it logs another number or name"
    pairs = zip(earlier.work.outside, later.work.outside)
    are_tensors_alike = all(one is two or is_same(one, two) for one, two in pairs)
    return None if earlier.work.summary == later.work.summary and are_tensors_alike else "its work on the host differs"

"""``static_graph=True``: repeats a recorded step for another batch, without its Python."""

from typing import Any, List, NamedTuple, Optional

from torch import Tensor

from ..base import trees
from ..tape import stand_ins
from ..tape.graph import Kind, Value
from ..tape.script import Script
from ..tape.stand_ins import Handle
from ..tape.step import Step


class _BatchLeaf(NamedTuple):
    """Something of the batch that the step returns, and that is no tensor."""

    position: int


def result_template(result: Any, batch: Any, value_of: Any) -> Any:
    passed = {
        id(leaf): position
        for position, leaf in enumerate(trees.leaves_of(batch))
        if not isinstance(leaf, (int, type(None)))
    }

    def placeholder(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return value_of(leaf)
        return _BatchLeaf(passed[id(leaf)]) if id(leaf) in passed else leaf

    return trees.Template(result, placeholder)


class StaticStep:
    def __init__(self, step: Step, script: Script, result: trees.Template) -> None:
        self._plan, self._effects, self._logs, self.script, self._result = (
            step.plan,
            step.effects,
            step.logs,
            script,
            result,
        )
        self._numbers = {value: number for value, number in step.known.items() if value.node.kind is Kind.NUMBER}

    def repeat(self, step: Step) -> None:
        step.known = {**self._numbers, **self.script.play(step.batch)}
        step.plan, step.effects, step.logs = self._plan, self._effects, self._logs
        for effect in self._effects:
            step.promised.update(dict.fromkeys(effect.results, step.run_effects))

    def result_of(self, step: Step) -> Any:
        leaves: List[Any] = []

        def real(leaf: Any) -> Any:
            if isinstance(leaf, _BatchLeaf):
                leaves[:] = leaves or trees.leaves_of(step.batch)
                return leaves[leaf.position]
            if not isinstance(leaf, Value):
                return leaf
            stand_in = stand_ins.make(Handle(step, leaf), False)
            step.hold(stand_in)
            return stand_in

        return self._result.filled(real)

    def difference(self, other: "StaticStep") -> Optional[str]:
        if other._plan is not self._plan:
            known = {*self._plan.nodes}
            new = next((node for node in other._plan.nodes if node.line and node not in known), None)
            return "it keeps or logs other results" if new is None else f"it takes another path at {new.line}"
        number = next((value for value in self._numbers if self._numbers[value] != other._numbers.get(value)), None)
        if number is not None:
            before, after = self._numbers[number], other._numbers.get(number)
            return f"a number at {number.node.line} has changed from {before} to {after}"
        if not self.script.is_like(other.script):
            return "it prepares its inputs in another way, or from other Python values"
        if _arguments(self) != _arguments(other) or self._result.leaves != other._result.leaves:
            return "it logs or returns other Python values"
        return None


def _arguments(static: StaticStep) -> List[Any]:
    """A metric's ``==`` builds a new metric, so objects count by identity."""
    calls = [effect.arguments for effect in (*static._effects, *static._logs)]
    return [leaf if isinstance(leaf, trees.PRIMITIVES) else id(leaf) for leaf in trees.leaves_of(calls)]

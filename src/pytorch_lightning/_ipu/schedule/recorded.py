"""What a step has done, in a form that can be done again for another batch without its Python."""

from typing import Any, Dict, Optional

from ..tape.graph import Kind, Value
from ..tape.script import HostLog, Script
from ..tape.step import Step


class RecordedStep:
    """Holds a step's plan, the numbers that it used, and its work on the host."""

    def __init__(self, step: Step, log: HostLog, generation: int) -> None:
        self.plan, self.reads, self.generation = step.plan, step.reads, generation
        self._log, self._known = log, step.known
        self._script: Optional[Script] = None

    @property
    def script(self) -> Script:
        """It is made on first use, since most steps are never repeated."""
        if self._script is None:
            self._script = Script(self._log, self.plan.leaves)
        return self._script

    @property
    def numbers(self) -> Dict[Value, Any]:
        return {leaf: self._known[leaf] for leaf in self.plan.leaves if leaf.node.kind is Kind.NUMBER}

    def inputs_for(self, batch: Any) -> Dict[Value, Any]:
        """Returns the inputs that the step would make of this batch, as far as it can tell."""
        try:
            inputs = self.script.play(batch) if self.script.fits(batch) else {}
        except (RuntimeError, IndexError):  # its shapes followed from the values of another batch
            return {}
        return {leaf: each for leaf, each in inputs.items() if (each.shape, each.dtype) == leaf.form[:2]}

"""What a step has done, in a form that can be done again for another batch without its Python."""

from typing import Any, Dict, List, Optional

from torch import Tensor

from ..base import trees
from ..base.private import without_subclasses
from ..tape.graph import Kind, Value
from ..tape.host_log import HostLog
from ..tape.script import Preview
from ..tape.step import Step


def _forms_of(tensors: List[Tensor]) -> List[Any]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


class RecordedStep:
    """The plan of a finished step, the numbers that it used, and its work on the host.

    The queue makes one for each step on the tape. Forecasts and repetitions take it as their pattern.
    """

    def __init__(self, step: Step, log: HostLog, generation: int) -> None:
        self.plan, self.reads, self.generation = step.plan, step.reads, generation
        self.numbers = {value: each for value, each in step.known.items() if value.node.kind is Kind.NUMBER}
        self._log: Optional[HostLog] = log
        self._preview: Preview
        self._forms: List[Any] = []

    @property
    def preview(self) -> Preview:
        """Returns the step's work on the host, in a form that can run on another batch.

        It is made on first use, since most steps are never a pattern. Only then can the batch be let go of.
        """
        if self._log is not None:
            log, self._log = self._log, None
            with without_subclasses():  # a tensor of the log may await the device by now, and must not be read
                self._preview, self._forms = Preview(log.entries, log.batch, self.plan.leaves), _forms_of(log.batch)
        return self._preview

    def inputs_for(self, batch: Any) -> Dict[Value, Any]:
        """Returns the inputs that the step would make of this batch, as far as it can tell."""
        preview, tensors = self.preview, trees.tensors_of(batch)
        found = preview.run(tensors) if _forms_of(tensors) == self._forms else None
        if found is None:
            return {}
        inputs, _ = found
        return {leaf: each for leaf, each in inputs.items() if (each.shape, each.dtype) == leaf.form[:2]}

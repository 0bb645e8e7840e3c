"""Keeps compiled programs from one run of a Trainer to the next. Meanwhile they hold no IPU."""

from typing import Dict, Hashable, List, NamedTuple, Optional, Tuple

from torch import nn

from ..base.interrupts import finish
from ..base.options import fingerprint
from ..tape.graph import Graph
from .cache import StageSettings
from .program import Program
from .weights import Weights


class _Retained(NamedTuple):
    graph: Graph  #: a program serves only the nodes that it was compiled from
    programs: List[Program]
    settings: str


class Retention:
    """Has each stage's graph and programs, and the mirrors of the weights that those programs read."""

    def __init__(self) -> None:
        self._weights: Optional[Weights] = None
        self._precision = ""
        self._stages: Dict[Hashable, _Retained] = {}

    def weights_for(self, module: nn.Module, precision: str) -> Weights:
        """Begins a run. All programs are dropped unless it has the module and the precision of the last."""
        if self._weights is not None and (self._weights.module is not module or self._precision != precision):
            self.clear()
        self._weights, self._precision = Weights(module, precision != "32-true", self._weights), precision
        return self._weights

    def take(self, stage: Hashable, settings: StageSettings) -> Tuple[Graph, List[Program]]:
        """Hands over what an earlier run has left of this stage, if that run had the same settings."""
        retained = self._stages.pop(stage, None)
        if retained is not None and retained.settings == _fingerprint(settings):
            return retained.graph, retained.programs
        _destroy([] if retained is None else retained.programs)
        return Graph(), []

    def keep(self, stage: Hashable, settings: StageSettings, graph: Graph, programs: List[Program]) -> None:
        if programs:
            self._stages[stage] = _Retained(graph, programs, _fingerprint(settings))

    def clear(self) -> None:
        stages, self._stages, self._weights = self._stages, {}, None
        _destroy([program for retained in stages.values() for program in retained.programs])


def _fingerprint(settings: StageSettings) -> str:
    return f"{fingerprint(settings.options)} {settings.ipus_per_replica}"


def _destroy(programs: List[Program]) -> None:
    finish([program.executor.destroy for program in programs])

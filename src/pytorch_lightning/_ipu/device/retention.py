"""Keeps compiled programs from one run of a Trainer to the next. Meanwhile they hold no IPU."""

from typing import Dict, Hashable, List, NamedTuple, Optional, Tuple

from torch import nn

from ..base.interrupts import finish
from ..base.options import fingerprint
from ..tape.graph import Graph
from .program import Program
from .settings import StageSettings
from .weights import Weights


class _Retained(NamedTuple):
    """What a run has left of one stage."""

    graph: Graph  #: a program serves only the nodes that it was compiled from
    programs: List[Program]
    settings: str  #: the fingerprint of the settings that the programs were compiled with


class Retention:
    """Holds each stage's graph and programs between runs, and the mirrors of the weights that those programs read.

    The strategy has one for its whole life.
    """

    def __init__(self) -> None:
        self._weights: Optional[Weights] = None
        self._precision = ""
        self._stages: Dict[Hashable, _Retained] = {}

    def weights_for(self, module: nn.Module, precision: str) -> Weights:
        """Returns the weights for a new run. Drops all programs if the module or the precision has changed."""
        if self._weights is not None and (self._weights.module is not module or self._precision != precision):
            self.clear()
        self._weights, self._precision = Weights(module, precision != "32-true", self._weights), precision
        return self._weights

    def take(self, stage: Hashable, settings: StageSettings) -> Tuple[Graph, List[Program]]:
        """Hands over what an earlier run has left of this stage, if that run had the same settings."""
        retained = self._stages.pop(stage, None)
        if retained is not None and retained.settings == _fingerprint(settings):
            return retained.graph, retained.programs
        if retained is not None:
            _destroy(retained.programs)
        return Graph(), []

    def keep(self, stage: Hashable, settings: StageSettings, graph: Graph, programs: List[Program]) -> None:
        """Keeps a stage's programs, which must be detached, for a later run."""
        if programs:
            self._stages[stage] = _Retained(graph, programs, _fingerprint(settings))

    def clear(self) -> None:
        stages, self._stages, self._weights = self._stages, {}, None
        _destroy([program for retained in stages.values() for program in retained.programs])


def _fingerprint(settings: StageSettings) -> str:
    return f"{fingerprint(settings.options)} {settings.ipus_per_replica}"


def _destroy(programs: List[Program]) -> None:
    finish([program.executor.destroy for program in programs])

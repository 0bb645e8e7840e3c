"""What the Trainer's side and the queues tell a program cache, and the record that they get of each compile."""

import os
from dataclasses import dataclass
from typing import Any, Dict, Hashable, List, NamedTuple, Union

from ..base.options import Geometry


class Compilation(NamedTuple):
    """One compile of a step, as ``IPUStrategy.compilations`` lists it."""

    stage: Any
    reason: str
    seconds: float


@dataclass
class StageSettings:
    """What the programs of a stage have to know of the run. The Trainer's side makes it, and keeps it current."""

    stage: Any  #: Lightning's ``RunningStage``, which serves only as a key here
    step_name: str  #: such as ``"training_step"``, for messages
    options: Any  #: the stage's ``poptorch.Options``, of which each program gets an adjusted copy
    ipus_per_replica: Union[int, str]
    has_own_iterations: bool  #: whether the options' device iterations are ours to adapt
    cache_folder: Union[str, os.PathLike, None]  #: where PopTorch keeps executables between runs
    compiles_only: bool  #: whether the run ends after compiling, and so needs no IPU
    max_compiles: int
    compilations: List[Compilation]  #: the strategy's list, which gets each compile
    descriptions: List[str]  #: the strategy's list, which gets the text of each program
    executors: Dict[Any, Any]  #: the strategy's dictionary, which gets the executor that the stage has used last
    period: Hashable = None  #: the epoch and the loader, within which the compiles are counted


class CallRequirements(NamedTuple):
    """What a call with a native update asks of its program, besides the variants."""

    geometry: Geometry
    has_spare_slots: bool = False  #: whether some micro-batches are padding, which a fused batch norm would count
    is_last_call: bool = False  #: whether it ends the epoch, which matters only for explaining a compile

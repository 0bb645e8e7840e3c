"""Begins and ends the tracking of a step. The work in between is done in ``tracking/``."""

from typing import Dict, List
from weakref import WeakValueDictionary

from torch import Tensor

from ..base.storages import count_users, storage_id
from .graph import Graph, Kind, Value
from .host_log import HostLog
from .inputs import Inputs
from .step import Step
from .tracking.weights import DeviceWeights
from .tracking.wrappers import dissolve_wrappers
from .tracking.writes import WriteTracker


class Tracker(WriteTracker):
    """Knows which value each tensor of the running step has. Writes and views end here: the graph has neither.

    Each ``Recorder`` makes one. Call its methods with the handlers of tensor subclasses switched off.
    """

    def __init__(self, weights: DeviceWeights, graph: Graph) -> None:
        super().__init__(graph)
        self._weights = weights
        self._weight_values = {}
        self._adopted = {}
        self.results = WeakValueDictionary()
        self.statistics = set()
        self.wrappers = {}
        self.undecided = {}
        self.inputs = Inputs(self, self.results)

    def begin(self, step: Step, halved: Dict[int, Tensor], writes_weights: bool) -> None:
        """Begins to track a step. ``halved`` has the batch's tensors in float16, by the identity of the originals."""
        self.restart()
        self.step = self.inputs.step = step
        self.log = HostLog(step.batch)
        self.writes_weights = writes_weights
        self.inputs.begin(self.log, halved)
        if self.wrappers:  # a step has failed
            dissolve_wrappers(self.wrappers)
        self.may_write = lambda name, value: False
        self.outdated = ()
        self.take_over_update = None
        self.undecided = {}
        self.owners = {}
        self.overwritten = set()
        self._exposed = []
        self._aliases = {}
        self._sharing = []
        self._host_leaves = {}
        self.weight_memories = {}
        #: For the data of each packed sequence, the padded value that it was packed from.
        self.padded: Dict[Value, Value] = {}
        if self._adopted:
            self._adopted = {key: memory for key, memory in self._adopted.items() if memory in memory.step.on_host}

    @property
    def is_in_plain_state(self) -> bool:
        """Tells whether each real tensor but the weights has its own values, and each weight may be used."""
        return not (self._adopted or self.undecided or self.outdated or self.padded or self.wrappers or self._sharing)

    def count_special_cases(self) -> int:
        """Returns a number that grows with each aliasing of real tensors that the step makes."""
        return len(self._host_leaves) + len(self._aliases) + len(self._exposed) + len(self.overwritten)

    def weight_writes(self) -> Dict[str, Value]:
        """Returns the last value of each weight that the step has written to."""
        if self._sharing:
            self._end_sharing()
        memories = self.weight_memories.items()
        return {name: memory.value for name, memory in memories if memory.value.node.kind is not Kind.WEIGHT}

    def end(self) -> List[Value]:
        """Ends the step, and returns the values of all tensors that outlive it."""
        step = self.step
        dissolve_wrappers(self.wrappers)
        self.log = HostLog(None)
        self.inputs.begin(self.log, {})
        self._aliases = {}
        self._exposed = []
        self.owners = {}
        self._host_leaves = {}
        self.undecided = {}
        self.take_over_update = None
        # A real tensor needs no values if nobody else refers to its storage any more.
        for memory in [each for each in step.on_host if count_users(each.host) == 1]:  # type: ignore[arg-type]
            step.on_host.remove(memory)
            del self._adopted[storage_id(memory.host)]  # type: ignore[arg-type]
            memory.host = None
        wanted = [memory.value for memory in step.on_host]
        for stand_in in step.kept():
            shared = stand_in.handle.memory
            if shared is None or (shared.host is None and shared.weight is None):
                wanted.append(self.current(stand_in.handle))
            elif stand_in.handle.alias is not None:  # no later step may lead a gradient through it to the weight
                stand_in.handle.value = self._detached(stand_in.handle.value)
        return wanted

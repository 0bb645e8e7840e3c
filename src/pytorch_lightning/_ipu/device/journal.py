"""Takes an update back, which PopART cannot: from a copy of the device's state and the inputs of all calls since."""

from typing import Any, Dict, List, NamedTuple, Optional

import torch
from torch import Tensor

from ..base.calls import map_tensors
from ..base.tensors import copy_of
from .program import Program

# A new copy costs a transfer. It is due once the inputs since the last outweigh it many times, or a replay gets long.
_INPUTS_PER_COPY, _LEAST_BYTES, _MOST_CALLS = 16, 2**28, 1000


class Entry(NamedTuple):
    """All that is needed to make one call again."""

    inputs: List[Tensor]
    settings: List[Dict[str, Any]]  #: of the optimizer's groups
    seed: Optional[int]


def _bytes(tensors: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class Journal:
    """A copy of a training program's weights and optimizer state, and the calls that it has had since.

    The ``Device`` begins one at a tentative update. It is valid while the program stays attached and the host edits
    nothing.
    """

    def __init__(self, program: Program, mirrors: Dict[str, Tensor]) -> None:
        """Copies the state that a replay starts from. The mirrors must be current."""
        assert program.twin is not None
        self.program, self._optimizer = program, program.twin.optimizer
        self._mirrors = [(mirrors[name], mirrors[name].clone()) for name in program.changed_weights]
        self._state, self._first_settings = map_tensors(self._optimizer.state_dict(), copy_of), self._settings()
        self._entries: List[Entry] = []
        copied = _bytes(saved for _, saved in self._mirrors) + _bytes((self._state["ipu_state"] or {}).values())
        self._room = max(_LEAST_BYTES, _INPUTS_PER_COPY * copied)

    def _settings(self) -> List[Dict[str, Any]]:
        return [
            {key: value for key, value in group.items() if key != "params"} for group in self._optimizer.param_groups
        ]

    def entry(self, inputs: List[Tensor], seed: Optional[int]) -> Entry:
        """Returns the entry for a call that is about to be made. Equal settings share one list."""
        settings = self._settings()
        earlier = self._entries[-1].settings if self._entries else None
        return Entry(inputs, earlier if earlier is not None and earlier == settings else settings, seed)

    def add(self, entry: Entry) -> bool:
        """Adds a call that counts, and tells whether the journal is still worth keeping."""
        self._entries.append(entry)
        self._room -= _bytes(entry.inputs)
        return self._room > 0 and len(self._entries) < _MOST_CALLS

    def replay(self) -> None:
        """Restores the copy and makes all calls again, which leaves the device as the last did. It can be repeated."""
        executor, latest = self.program.executor, self._settings()
        with torch.no_grad():
            for mirror, saved in self._mirrors:
                mirror.copy_(saved)
        executor.copyWeightsToDevice()
        self._send(self._first_settings)
        self._optimizer.load_state_dict(map_tensors(self._state, copy_of))
        for entry in self._entries:
            self._send(entry.settings)
            if entry.seed is not None:
                executor.rng_state = [entry.seed]
            executor(*entry.inputs)
        self._send(latest)

    def _send(self, settings: List[Dict[str, Any]]) -> None:
        for group, saved in zip(self._optimizer.param_groups, settings):
            group.update(saved)
        self.program.executor.setOptimizer(self._optimizer)

"""Tells the user early that a step keeps taking new paths, and where they part."""

from typing import Dict, FrozenSet, List, Sequence

from ...utilities.rank_zero import rank_zero_warn
from ..base.errors import quoted
from ..device.explaining import batch_shapes
from ..device.settings import StageSettings
from ..device.slot import Slot
from ..tape.graph import Call, Node

_PATHS_BEFORE_ADVICE = 3


class PathAdvice:
    """Counts the paths that batches of the same shapes have been compiled for within one epoch."""

    def __init__(self) -> None:
        self._period: object = None
        self._paths: Dict[str, List[FrozenSet[Node]]] = {}
        self._has_advised = False

    def note_compile(self, slots: Sequence[Slot], settings: StageSettings) -> None:
        """Notes the paths of slots that have just been compiled for, and warns once when they become too many."""
        if self._period != settings.period:
            self._period, self._paths = settings.period, {}
        for slot in slots:
            paths = self._paths.setdefault(repr(batch_shapes(slot)), [])
            path = frozenset(node for node in slot.plan.nodes if _is_forward(node))
            if any(path <= known for known in paths):
                continue
            paths.append(path)
            if len(paths) == _PATHS_BEFORE_ADVICE and not self._has_advised:
                self._has_advised = True
                rank_zero_warn(_advice(path.difference(*paths[:-1]) or path - paths[-2], settings))


def _is_forward(node: Node) -> bool:
    """Tells whether a node belongs to the forward pass.

    The update does not count as a path, since it differs at first, and between the batches that it accumulates.
    """
    return isinstance(node, Call) and node.follows_inputs and not node.follows_gradient


def _advice(new: FrozenSet[Node], settings: StageSettings) -> str:
    first = min(new, key=lambda node: node.order)
    return (
        f"`{settings.step_name}` has taken {_PATHS_BEFORE_ADVICE} different paths for batches of the same shapes. Each"
        f" takes a compile, which is minutes on an IPU, and training stops after {settings.max_compiles} in one epoch."
        " If they go on changing, as with LayerDrop or with experts that get no token, switch that off, as"
        " `layerdrop=0` does, or compute both sides and choose with `torch.where`. The latest one parts from the"
        f" others here:{quoted(first.decided_at or first.line)}"
    )

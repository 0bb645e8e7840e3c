"""Has the host compute the tails of whole steps, from calls of their own program that change nothing.

Such a call has the seed and the slots of the call that follows it, so dropout is the same in both.
"""

from typing import Any, Dict, List, Sequence, Set

import torch

from ..device.program import Program
from ..device.slot import Slot
from ..tape.graph import Kind, Node, Value, ancestors
from ..tape.step import Step
from .caller import Caller


class _DryRunSlot:
    """Takes a slot's place in a call that changes nothing.

    Its outputs are kept apart from the step's, since some follow from blank crossings.
    """

    def __init__(self, slot: Slot) -> None:
        self.plan, self.halved, self._slot = slot.plan, slot.halved, slot
        self.known: Dict[Value, Any] = {}

    def leaf(self, value: Value) -> Any:
        return self._slot.leaf(value)


def leaf_or_blank(step: Step, value: Value) -> Any:
    """Returns the step's value for a leaf, or zeros, a *blank*, for a crossing that the host has yet to compute."""
    if value in step.crossings and value not in step.known:
        return torch.zeros(value.form.shape, dtype=value.form.dtype)
    return step.leaf(value)


def weights_before_tail(step: Step) -> Set[str]:
    """Returns the names of the weights that the step's tails depend on."""
    return {node.name for node in ancestors(step.crossings.values()) if node.kind is Kind.WEIGHT}


def fill_crossings(caller: Caller, program: Program, slots: Sequence[Slot], steps: Dict[int, Step]) -> None:
    """Computes all crossings of ``steps``, which are given by their place among the slots.

    One call serves a loss. If the update has a tail of its own, which needs the gradients, that takes another.
    """
    for step in steps.values():
        _forget_other_draws(step)
    waiting = {place: step for place, step in steps.items() if _fill_what_is_known(step)}
    while waiting:
        dry_slots = list(map(_DryRunSlot, slots))
        caller.call(program, dry_slots, commits=False)
        for place, step in waiting.items():
            outputs, blank = dry_slots[place].known, _after_blanks(step)
            step.known.update({value: outputs[value] for value in step.plan.outputs if value.node not in blank})
        waiting = {place: step for place, step in waiting.items() if _fill_what_is_known(step)}


def _forget_other_draws(step: Step) -> None:
    """Drops what a read has computed for a step with dropout, and keeps only the step's own inputs.

    Those values may come from the host or from another program, and so from other masks.
    """
    has_read = not step.known.keys().isdisjoint(step.plan.outputs)
    if has_read and any(getattr(node, "is_random", False) for node in step.plan.nodes):
        step.forget([value for value in step.known if value.node.operands or value in step.crossings])


def _lacking(step: Step) -> List[Value]:
    """Returns the crossings that have not been computed."""
    return [crossing for crossing in step.crossings if crossing not in step.known]


def _after_blanks(step: Step) -> Set[Node]:
    """Returns the nodes whose values are wrong as long as the lacking crossings are blank."""
    found = {crossing.node for crossing in _lacking(step)}
    for node in ancestors(step.plan.outputs):
        if any(operand.node in found for operand in node.operands):
            found.add(node)
    return found


def _fill_what_is_known(step: Step) -> bool:
    """Computes the crossings that need no further output of the device, and tells whether any is left."""
    missing = {value.node for value in step.plan.outputs if value not in step.known}
    for crossing in _lacking(step):
        source = step.crossings[crossing]
        if missing.union(each.node for each in _lacking(step)).isdisjoint(ancestors([source], step.known.__contains__)):
            step.known[crossing] = step.compute(source)
    step.drop_intermediates()
    return bool(_lacking(step))

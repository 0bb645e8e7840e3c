"""The programs of steps that make the update themselves."""

from typing import Collection, Dict, Iterable, List, Optional, Sequence, Tuple, Union

from ..base import placement
from ..base.options import Geometry
from ..tape.graph import Kind, Value, ancestors
from ..tape.plan import Plan
from ..update.kinds import NotNative
from .cache import ProgramCache
from .code import Code, Variant, variants_for
from .device import Device
from .layout import Layout
from .program import Program
from .settings import CallRequirements, StageSettings
from .slot import Slot
from .weights import Weights


def refusal_for(what: str, obstacle: NotNative) -> Exception:
    """Returns the error for a step that needs a whole step because of ``obstacle``, while ``what`` rules one out."""
    return NotNative(obstacle.reason, f"Only PopART's update works with {what}. {obstacle.remedy}")


def leading_to(wanted: Value, outputs: Collection[Value]) -> Optional[List[Value]]:
    """Returns the ``outputs`` from which the host can finish ``wanted``, or ``None`` if it would need a weight."""
    available = {*outputs}
    nodes = ancestors([wanted], available.__contains__)
    if any(node.kind is Kind.WEIGHT for node in nodes):
        return None
    return [value for value in (wanted, *(each for node in nodes for each in node.operands)) if value in available]


class WholeStepCache(ProgramCache):
    """The cache of whole steps, which takes the place of the training cache when PopART cannot make the update.

    A change of programs reloads the device. So all paths that take batches of one shape share a program.
    """

    def __init__(self, settings: StageSettings, weights: Weights, device: Device, obstacle: NotNative) -> None:
        super().__init__(settings, weights, device, None, None)
        self._obstacle = obstacle
        self._transient_writes: List[Dict[str, Value]] = []  # of the variants that later programs can do without

    def expect_once(self, plans: Iterable[Union[Plan, Variant]]) -> None:
        """Notes that later programs can do without these paths, such as the update that creates the state."""
        self._transient_writes += [plan.writes for plan in plans]

    def giving(self, wanted: Value) -> Optional[Tuple[Program, Variant]]:
        """Returns a program, and a variant of it, from whose outputs the host can finish ``wanted``."""
        for program in self.programs:
            if program.is_outdated(self._weights):
                continue
            for variant in program.code.variants:
                if leading_to(wanted, variant.outputs) is not None:
                    return program, variant
        return None

    def find(self, slots: Sequence[Slot], needs: Optional[CallRequirements] = None) -> Optional[Program]:
        """Returns the most recently used program that serves all of these slots, or ``None``."""
        plans, geometry = dict.fromkeys(slot.plan for slot in slots), self.geometry
        fitting = (program for program in self.programs if program.geometry == geometry)
        return next((program for program in fitting if self._serves(program, plans, None)), None)

    def _code(self, slots: Sequence[Slot], needs: Optional[CallRequirements]) -> Code:
        """Returns the code for these slots, and for the earlier paths that begin with the same input."""
        known = [each for program in self.programs for each in program.code.variants]
        variants = variants_for(slots, known)
        inputs = {*map(_first_input, variants)}
        for each in known:
            is_new = not any(each.is_like(other) for other in variants)
            if (
                is_new
                and _first_input(each) in inputs
                and each.writes not in self._transient_writes
                and self._is_current(each)
            ):
                variants.append(each)
        return Code(variants, [], is_masked=True, masks_norms=True, is_whole_step=True)

    def _is_current(self, variant: Variant) -> bool:
        """Tells whether all weights that the variant reads or writes still exist, and those that it reads still fit."""
        for node in ancestors(variant.roots()):
            if node.kind is Kind.WEIGHT:
                weight, form = self._weights.tensors.get(node.name), node.results[0].form
                if weight is None or (weight.shape, weight.dtype) != (form.shape, form.dtype):
                    return False
        return all(name in self._weights.tensors for name in variant.writes)

    def _replaces(self, new: Program, old: Program) -> bool:
        lasting = [variant for variant in old.code.variants if variant.writes not in self._transient_writes]
        return all(any(each.is_like(variant) for each in new.code.variants) for variant in lasting)

    def _layout(self, code: Code, geometry: Geometry) -> Layout:
        blocks = [block.ipu for place in {node.place for node in code.nodes} for block in place.blocks]
        if None in blocks or (blocks and placement.lists_stages(self.settings.options)):
            raise refusal_for("stages that the options list", self._obstacle)
        return super()._layout(code, geometry)


def _first_input(variant: Variant) -> Optional[Value]:
    inputs = (value for value in variant.examples if value.node.kind is Kind.INPUT)
    return min(inputs, key=lambda value: value.node.order, default=None)

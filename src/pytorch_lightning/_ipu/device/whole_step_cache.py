"""The programs of steps that make the update themselves."""

from typing import Any, Collection, List, Optional, Sequence, Tuple

from ..base import placement
from ..base.options import Geometry
from ..tape.graph import Kind, Value, ancestors
from ..tape.plan import Plan
from ..update.kinds import NotNative
from .cache import CallRequirements, ProgramCache, StageSettings
from .code import Code, Slot, Variant, variants_for
from .device import Device
from .layout import Layout
from .program import Program
from .weights import Weights


def refusal_for(what: str, obstacle: NotNative) -> Exception:
    return NotNative(obstacle.reason, f"Only PopART's update works with {what}. {obstacle.remedy}")


def leading_to(wanted: Value, outputs: Collection[Value]) -> Optional[List[Value]]:
    """Those of ``outputs`` from which the host can finish ``wanted``, or ``None`` if it would need a weight."""
    available = {*outputs}
    nodes = ancestors([wanted], available.__contains__)
    if any(node.kind is Kind.WEIGHT for node in nodes):
        return None
    return [value for value in (wanted, *(each for node in nodes for each in node.operands)) if value in available]


class WholeStepCache(ProgramCache):
    """A change of programs reloads the device. So all paths that take batches of one shape share a program."""

    def __init__(self, settings: StageSettings, weights: Weights, device: Device, obstacle: NotNative) -> None:
        super().__init__(settings, weights, device, None, None)
        self._obstacle = obstacle
        self._passing: List[Any] = []

    def expect_once(self, plans: Collection[Plan]) -> None:
        """Later programs can do without these."""
        self._passing += [plan.writes for plan in plans]

    def giving(self, wanted: Value) -> Optional[Tuple[Program, Variant]]:
        for program in self.programs:
            for variant in () if program.is_outdated(self._weights) else program.code.variants:
                if leading_to(wanted, variant.outputs) is not None:
                    return program, variant
        return None

    def find(self, slots: Sequence[Slot], needs: Optional[CallRequirements] = None) -> Optional[Program]:
        plans, geometry = dict.fromkeys(slot.plan for slot in slots), self.geometry
        fitting = (program for program in self.programs if program.geometry == geometry)
        return next((program for program in fitting if self._serves(program, plans, None)), None)

    def _code(self, slots: Sequence[Slot], needs: Optional[CallRequirements]) -> Code:
        known = [each for program in self.programs for each in program.code.variants]
        variants = variants_for(slots, known)
        inputs = {*map(_first_input, variants)}
        for each in known:
            is_new = not any(each.is_like(other) for other in variants)
            if is_new and _first_input(each) in inputs and each.writes not in self._passing and self._is_current(each):
                variants.append(each)
        return Code(variants, [], is_masked=True, masks_norms=True, is_whole_step=True)

    def _is_current(self, variant: Variant) -> bool:
        """Its weights are still there, and it has an example of each input."""
        for node in ancestors(variant.roots()):
            weight = self._weights.tensors.get(node.name) if node.kind is Kind.WEIGHT else None
            if node.kind is Kind.WEIGHT and (
                weight is None or (weight.shape, weight.dtype) != node.results[0].form[:2]
            ):
                return False
        return all(name in self._weights.tensors for name in variant.writes)

    def _replaces(self, new: Program, old: Program) -> bool:
        lasting = [variant for variant in old.code.variants if variant.writes not in self._passing]
        return all(any(each.is_like(variant) for each in new.code.variants) for variant in lasting)

    def _layout(self, code: Code, geometry: Geometry) -> Layout:
        blocks = [block.ipu for place in {node.place for node in code.nodes} for block in place.blocks]
        if None in blocks or (blocks and placement.lists_stages(self.settings.options)):
            raise refusal_for("stages that the options list", self._obstacle)
        return super()._layout(code, geometry)


def _first_input(variant: Variant) -> Optional[Value]:
    inputs = (value for value in variant.examples if value.node.kind is Kind.INPUT)
    return min(inputs, key=lambda value: value.node.order, default=None)

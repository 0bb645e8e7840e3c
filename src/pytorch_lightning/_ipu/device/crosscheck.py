"""Compares a new program's first results with the host's, since nobody has seen these programs on real IPUs."""

from collections import Counter
from typing import Any, Dict

import torch
from torch import Tensor

from ...utilities.rank_zero import rank_zero_warn
from ..base.errors import quoted
from ..tape.derivatives import SumOfReplicas
from ..tape.graph import Call, Kind, Value, ancestors
from ..tape.step import HAVE_NO_CPU_FORM, run_on_host
from .slot import Slot

_TOLERANCE = {torch.float: 0.02, torch.half: 0.2}
_NEGLIGIBLE = 0.01


def on_host(slot: Slot, weights: Dict[str, Tensor]) -> Dict[Value, Tensor]:
    """Computes the float outputs that the device is about to give for this slot.

    The result is empty if the host cannot do the same, as when the step draws random numbers.
    """
    outputs = [value for value in slot.plan.outputs if value.form.dtype in _TOLERANCE and value not in slot.known]
    nodes = ancestors(outputs)
    if any(getattr(node, "is_random", False) or isinstance(node, SumOfReplicas) for node in nodes):
        return {}
    if any(node.name in HAVE_NO_CPU_FORM or node.name == "ipu_print_tensor" for node in nodes):
        return {}
    tensors: Dict[Value, Any] = {}
    uses = Counter([*outputs, *(value for node in nodes for value in node.operands)])
    for node in nodes:
        if isinstance(node, Call):
            tensors.update(zip(node.results, run_on_host(node, [tensors[value] for value in node.operands])))
            uses.subtract(node.operands)
            for value in {each for each in node.operands if not uses[each]}:
                del tensors[value]
        else:
            value = node.results[0]
            tensors[value] = weights[node.name] if node.kind is Kind.WEIGHT else slot.leaf(value)
    return {value: tensors[value].clone() for value in outputs}


def compare(expected: Dict[Value, Tensor], slot: Slot, step_name: str) -> None:
    """Warns if one of the slot's outputs is further from what the host has computed than rounding explains."""
    has_half = any(
        value.form.dtype in (torch.half, torch.bfloat16) for node in slot.plan.nodes for value in node.results
    )
    for value, wanted in expected.items():
        is_finite = wanted.float().isfinite()
        wanted, found = wanted.float()[is_finite], slot.known[value].float()[is_finite]
        size, error = float(wanted.norm()), float((found - wanted).norm())
        if not error <= _TOLERANCE[torch.half if has_half else torch.float] * (size + _NEGLIGIBLE):
            rank_zero_warn(
                f"For the first batch of `{step_name}`, the IPU's result is {error:.3g} away from the CPU's, whose norm"
                f" is {size:.3g}. Do not trust this run. Please send us this message, the step's code and the output of"
                f" `python -m lightning_ipu doctor`.{quoted(value.node.line)}"
            )
            return

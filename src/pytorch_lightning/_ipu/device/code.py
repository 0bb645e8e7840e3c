"""What a program computes, and where each value of a micro-batch lies among its inputs and outputs."""

from functools import lru_cache
from itertools import zip_longest
from typing import Any, Dict, FrozenSet, List, NamedTuple, Optional, Protocol, Sequence, Set, Tuple

import torch
from torch import Tensor

from ..base.errors import quoted
from ..batching.call import extremes, joined, within_32_bits
from ..lowering import lower
from ..lowering.interpreter import Interpreter
from ..lowering.pointwise import with_ends_of_float16
from ..lowering.stages import Schedule
from ..lowering.terms import Term
from ..tape.graph import Kind, Limits, Node, TensorMetadata, Value, ancestors
from ..tape.plan import Plan
from ..tape.subclasses import as_plain
from ..update.native import mark_loss
from .number_table import NumberTable

_BEYOND_FLOAT16 = 1e9


class Slot(Protocol):
    """One micro-batch of a call."""

    plan: Plan
    known: Dict[Value, Any]
    halved: Dict[Value, Tensor]

    def leaf(self, value: Value) -> Any: ...


class Variant(NamedTuple):
    """One way through the step. Steps that differ only in what they want back share one."""

    loss: Optional[Value]
    writes: Dict[str, Value]
    trained: FrozenSet[str]
    outputs: Tuple[Value, ...]
    examples: Dict[Value, Any]  #: inputs and numbers for the slots that have none of their own

    def is_like(self, plan: Any) -> bool:
        return self.loss is plan.loss and self.writes == plan.writes

    def serves(self, plan: Plan) -> bool:
        return self.is_like(plan) and {*plan.outputs} <= {*self.outputs}

    def roots(self) -> List[Value]:
        return [*([] if self.loss is None else [self.loss]), *self.outputs, *self.writes.values()]


def variants_for(slots: Sequence[Slot], earlier: Sequence[Variant]) -> List[Variant]:
    """They also give what ``earlier`` ones of the same way gave, so that occasional wishes cost one compile."""
    variants: List[Variant] = []
    for slot in slots:
        plan = slot.plan
        position = next((count for count, each in enumerate(variants) if each.is_like(plan)), len(variants))
        if position == len(variants):
            fresh = Variant(plan.loss, plan.writes, plan.trained, (), {})
            variants.append(next((each for each in earlier if each.is_like(plan)), fresh))
        known = variants[position]
        examples = {
            **{leaf: _own(slot.leaf(leaf)) for leaf in plan.leaves if leaf not in known.examples},
            **known.examples,
        }
        variants[position] = known._replace(
            outputs=tuple(dict.fromkeys((*known.outputs, *plan.outputs))), examples=examples
        )
    return variants


def _own(example: Any) -> Any:
    """An input may lie in memory that is lent for one call."""
    return example.clone() if isinstance(example, Tensor) else example


class Code:
    """Each micro-batch goes through all variants, and a mask picks its own. A spare slot has none."""

    def __init__(
        self, variants: List[Variant], trained: Sequence[str], is_masked: bool, masks_norms: bool, is_whole_step: bool
    ) -> None:
        """The variants of a whole step share their inputs, and all that they compute alike."""
        self.variants, self._is_masked, self.masks_norms = variants, is_masked, masks_norms or len(variants) > 1
        self.is_whole_step, weights = is_whole_step, lower.WeightTerms(trained)
        #: For each variant that shares the program with others, whether a micro-batch is its own.
        self._gates = [Term("input", [], (), torch.bool) for _ in variants if is_masked and len(variants) > 1]
        if is_whole_step:
            self.lowered = lower.lower_together(variants)
        else:
            fuses = not self.masks_norms
            self.lowered = [
                lower.lower(each, each.trained & {*trained}, weights, fuses, gate)
                for each, gate in zip_longest(variants, self._gates)
            ]
        nodes = ancestors(root for variant in variants for root in variant.roots())
        self.nodes = set(nodes)
        self.weight_names = {node.name for node in nodes if node.kind is Kind.WEIGHT}.union(
            *(each.writes for each in variants)
        )
        self.trained: Set[str] = set().union(*(each.trained for each in variants))
        self._held = [node for node in nodes if node.constant is not None]
        separate = self.lowered[:1] if is_whole_step else self.lowered
        fed = [(count, value, term) for count, each in enumerate(separate) for value, term in each.inputs.items()]
        self._examples = [each.examples for each in variants]
        if is_whole_step:
            self._examples = [{value: example for each in self._examples for value, example in each.items()}]
        self._tensors = [each for each in fed if each[1].node.kind is Kind.INPUT]
        numbers = [each for each in fed if each[1].node.kind is Kind.NUMBER]
        self._floats, self._integers = (
            NumberTable([each for each in numbers if (each[2].dtype == torch.float) == is_float], self._examples)
            for is_float in (True, False)
        )
        self._outputs = list(dict.fromkeys(term for each in self.lowered for term in each.outputs))
        positions = {term: position for position, term in enumerate(self._outputs)}
        self._positions = [[positions[term] for term in each.outputs] for each in self.lowered]
        own_nodes = [{*ancestors(each.roots())} for each in variants] if len(variants) > 1 else [self.nodes]
        self._indices = [
            (position, node, limits, {count for count, each in enumerate(own_nodes) if node in each})
            for node in nodes
            for index, limits in getattr(node, "limits", {}).items()
            for position, (variant, value, _) in enumerate(self._tensors)
            if value is node.operands[index] and (is_whole_step or node in own_nodes[variant])
        ]
        self._served: Dict[Plan, Optional[int]] = {}
        native = [term for each in self.lowered if each.loss is not None for term in each.terms()]
        self._tries_overflow = any(term.dtype == torch.half for term in native)
        self.saturates: Optional[bool] = None  #: what has come of that overflow, once the program has run

    def changed_constant(self) -> Any:
        """A leaf that is compiled in, and has changed since."""
        return next((node for node in self._held if node.constant is None), None)

    def variant_of(self, plan: Plan) -> Optional[int]:
        if plan not in self._served:
            if len(self._served) > 1000:
                self._served.clear()
            self._served[plan] = next((count for count, each in enumerate(self.variants) if each.serves(plan)), None)
        return self._served[plan]

    def inputs(self, slots: Sequence[Optional[Slot]], commits: bool = True) -> List[Tensor]:
        """Unless it ``commits``, a whole step's call changes no weight."""
        own = [None if slot is None else self.variant_of(slot.plan) for slot in slots]

        def column(variant: int, value: Value, is_half: bool = False) -> List[Any]:
            # A spare slot repeats a real one, since a gradient of NaN would survive the mask of a lone variant.
            found = [
                (slot.halved[value] if is_half and value in slot.halved else slot.leaf(value))
                if slot is not None and (count == variant or self.is_whole_step) and value in slot.plan.leaves
                else None
                for slot, count in zip(slots, own)
            ]
            spare = next((each for each in found if each is not None), self._examples[variant][value])
            return [spare if each is None else each for each in found]

        inputs = [
            _input(column(count, value, term.dtype == torch.half), term.dtype) for count, value, term in self._tensors
        ]
        for position, node, limits, users in self._indices:
            indices = inputs[position]
            if len(users) < len(self.variants):  # the same input may mean something else to the others
                indices = indices.reshape(len(slots), -1)[[count in users for count in own]].flatten()
            if indices.numel():
                _check_indices(indices, node, limits)
        if self._integers.terms:
            inputs.append(within_32_bits(torch.tensor(self._integers.rows(slots, own))))
        floats, masked = self._floats.rows(slots, own), range(len(self.variants) if self._is_masked else 0)
        for row, count in zip(floats, own):
            row += [float(commits and count == variant) for variant in masked]
        if floats[0] or not inputs:  # PopTorch builds no program without an input
            inputs.append(torch.tensor([row or [0.0] for row in floats], dtype=torch.float))
        return inputs

    def trace(
        self, schedule: Schedule, weights: Dict[str, Tensor], inputs: Sequence[Tensor], loss_factor: float
    ) -> Tuple[Tensor, ...]:
        tensors = {term: tensor for (_, _, term), tensor in zip(self._tensors, inputs)}
        numbers = {term: (len(self._tensors), count) for count, term in enumerate(self._integers.terms)}
        numbers.update({term: (-1, count) for count, term in enumerate(self._floats.terms)})

        def number(vector: int, position: int) -> Tensor:
            return inputs[vector].narrow(1, position, 1).reshape(())

        def feed(term: Term) -> Tensor:
            if term in self._gates:
                return is_active(self._gates.index(term))
            if term in numbers:
                return number(*numbers[term])
            return tensors[term] if term.shape else tensors[term].reshape(())

        def share(variant: int) -> Tensor:
            return number(-1, len(self._floats.terms) + variant)

        @lru_cache(None)
        def is_active(variant: int) -> Any:
            return share(variant) > 0 if self._is_masked else None

        def masked(loss: Tensor, variant: int) -> Tensor:
            if self._gates:
                return torch.where(is_active(variant), loss, share(variant))
            return loss * share(variant) if self._is_masked else loss

        interpreter = Interpreter(weights, feed, inputs[0].device, self.lowered if self._gates else ())
        other_losses = [term for stage in schedule.stages for term in stage.terms if term.op == "ctc_loss"]
        own_losses = [each.loss for each in self.lowered if each.loss is not None]
        interpreter.run(schedule, is_active, [*self._outputs, *own_losses, *other_losses])
        outputs = list(map(interpreter.tensor, self._outputs))
        losses = [
            (count, interpreter.tensor(each.loss)) for count, each in enumerate(self.lowered) if each.loss is not None
        ]
        if losses:
            parts = [masked(loss, count) for count, loss in losses]
            total = sum(parts[1:], parts[0])
            rivals = list(map(interpreter.tensor, other_losses))
            if self._tries_overflow:
                outputs.append((total.detach() + _BEYOND_FLOAT16).half())
            outputs.append(mark_loss(total if loss_factor == 1 else total * loss_factor, rivals))
        return tuple(outputs or [number(-1, 0) + 0])  # PopTorch builds no program without an output

    def hand_out(self, outputs: Sequence[Tensor], slots: Sequence[Optional[Slot]]) -> None:
        """Gives each slot the values that it does not know yet."""
        if self._tries_overflow and self.saturates is None:
            self.saturates = bool(outputs[len(self._outputs)].float().isfinite().all())
        rows: Dict[int, Sequence[Tensor]] = {}
        for row, slot in enumerate(slots):
            variant = None if slot is None else self.variant_of(slot.plan)
            if slot is None or variant is None:
                continue
            for value, position in zip(self.variants[variant].outputs, self._positions[variant]):
                if position not in rows:
                    rows[position] = _rows_of(outputs[position], value.form, len(slots))
                part = rows[position][row]
                is_fit = (part.shape, part.dtype) == value.form[:2]
                slot.known.setdefault(value, part if is_fit else part.to(value.form.dtype).reshape(value.form.shape))


def _input(parts: List[Tensor], dtype: torch.dtype) -> Tensor:
    """The ends of a wider type, as masks use them, become those of float16. Any other overflow is an error."""
    try:
        return as_plain(joined(parts, dtype))
    except ValueError:
        if dtype != torch.half:
            raise
    return joined([with_ends_of_float16(as_plain(each)) for each in parts], dtype)


def _rows_of(output: Tensor, form: TensorMetadata, count: int) -> Sequence[Tensor]:
    """PopTorch returns a constant only once, and its tensors have an attribute that does not pickle."""
    if output.numel() == form.size:
        return [torch.empty(form.shape, dtype=form.dtype).copy_(output.view(form.shape))] * count
    return torch.empty((count, *form.shape), dtype=form.dtype).copy_(output.view(count, *form.shape)).unbind()


def _check_indices(indices: Tensor, node: Node, limits: Limits) -> None:
    """An IPU would take another element without a word."""
    (allowed, ignored), (low, high) = limits, extremes(indices)
    if allowed.start <= low and high < allowed.stop:
        return
    wrong = indices[((indices < allowed.start) | (indices >= allowed.stop))].tolist()
    for index in (each for each in wrong if each != ignored):
        raise IndexError(
            f"`{node.name}` gets the index {index}, but takes {allowed.start} to {allowed.stop - 1}. Check the labels"
            f" or the ids against the size of the layer.{quoted(node.line)}"
        )

"""What a program computes, and where each value of a micro-batch lies among its inputs and outputs."""

from functools import lru_cache
from itertools import zip_longest
from typing import Any, Dict, FrozenSet, List, NamedTuple, Optional, Sequence, Set, Tuple, Union

import numpy as np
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
from .slot import Slot

_BEYOND_FLOAT16 = 1e9


class Variant(NamedTuple):
    """One path through the step, as a program holds it. Steps that differ only in what they want back share one."""

    loss: Optional[Value]  #: what PopART derives
    writes: Dict[str, Value]  #: the new value of each weight that the step itself changes
    trained: FrozenSet[str]  #: the weights that the loss has a gradient for
    outputs: Tuple[Value, ...]
    examples: Dict[Value, Any]  #: inputs and numbers for the slots that have none of their own

    def is_like(self, other: Union[Plan, "Variant"]) -> bool:
        """Tells whether both have the same loss and the same writes, whatever outputs they give."""
        return self.loss is other.loss and self.writes == other.writes

    def serves(self, plan: Plan) -> bool:
        """Tells whether it does all that a step with this plan needs."""
        return self.is_like(plan) and {*plan.outputs} <= {*self.outputs}

    def roots(self) -> List[Value]:
        """Returns the values from which all that it computes can be reached."""
        losses = [] if self.loss is None else [self.loss]
        return [*losses, *self.outputs, *self.writes.values()]


def variants_for(slots: Sequence[Slot], earlier: Sequence[Variant]) -> List[Variant]:
    """Returns a variant for each path that these slots take.

    Each also has the outputs of an ``earlier`` variant of its path, so that a value which is wanted only now and then
    costs one compile.
    """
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
    """Returns a copy of an input, since that may lie in memory that is lent for one call."""
    return example.clone() if isinstance(example, Tensor) else example


class _Input(NamedTuple):
    """A tensor or a number that the host gives to one variant."""

    variant: int
    value: Value
    term: Term


class _IndexCheck(NamedTuple):
    """An input that a node takes as indices, so that the host has to check its range."""

    position: int  #: among the program's inputs
    node: Node
    limits: Limits
    users: Set[int]  #: the variants that have the node


class Code:
    """The lowered variants of one program, and the order of that program's inputs and outputs.

    Each micro-batch goes through all variants, and a mask picks its own. A spare slot, which only fills up a call,
    picks none. The inputs are the tensors, then a table of the integers if there are any, and last a table of the
    floats and the masks. Each has the rows of all micro-batches.
    """

    def __init__(
        self, variants: List[Variant], trained: Sequence[str], is_masked: bool, masks_norms: bool, is_whole_step: bool
    ) -> None:
        """Lowers the variants. Those of a whole step share their inputs, and all that they compute alike.

        Args:
            variants: The paths that the program holds.
            trained: The weights that PopART's optimizer updates.
            is_masked: Whether each micro-batch brings a mask, so that it can be left out.
            masks_norms: Whether batch norm has to obey the mask, which PopART's fused operator cannot.
            is_whole_step: Whether the variants make the update themselves.
        """
        self.variants, self._is_masked, self.is_whole_step = variants, is_masked, is_whole_step
        self.masks_norms = masks_norms or len(variants) > 1
        #: For each variant that shares the program with others, whether a micro-batch is its own.
        self._gates: List[Term] = []
        weights = lower.WeightTerms(trained)
        if is_masked and len(variants) > 1:
            self._gates = [Term("input", [], (), torch.bool) for _ in variants]
        if is_whole_step:
            self.lowered = lower.lower_together(variants)
        else:
            fuses = not self.masks_norms
            self.lowered = [
                lower.lower(each, each.trained & {*trained}, weights, fuses, gate)
                for each, gate in zip_longest(variants, self._gates)
            ]
        self.has_fused_norms = any(each.statistics for each in self.lowered)
        nodes = ancestors(root for variant in variants for root in variant.roots())
        self.nodes = set(nodes)
        read = {node.name for node in nodes if node.kind is Kind.WEIGHT}
        self.weight_names = read.union(*(each.writes for each in variants))
        self.trained: Set[str] = set().union(*(each.trained for each in variants))
        self._constants = [node for node in nodes if node.constant is not None]
        self._arrange_inputs()
        self._index_checks = self._find_index_checks(nodes)
        self._outputs = list(dict.fromkeys(term for each in self.lowered for term in each.outputs))
        positions = {term: position for position, term in enumerate(self._outputs)}
        self._positions = [[positions[term] for term in each.outputs] for each in self.lowered]  # for each variant
        self._served: Dict[Plan, Optional[int]] = {}
        native = [term for each in self.lowered if each.loss is not None for term in each.terms()]
        # A native update in float16 has one more output, which overflows on purpose.
        self._tries_overflow = any(term.dtype == torch.half for term in native)
        self.saturates: Optional[bool] = None  #: whether that overflow has stayed finite, once the program has run

    def _arrange_inputs(self) -> None:
        """Sorts what the host gives into tensors, floats and integers."""
        separate, self._examples = self.lowered, [each.examples for each in self.variants]
        if self.is_whole_step:
            separate = self.lowered[:1]
            self._examples = [{value: example for each in self._examples for value, example in each.items()}]
        fed = [_Input(count, value, term) for count, each in enumerate(separate) for value, term in each.inputs.items()]
        self._tensors = [each for each in fed if each.value.node.kind is Kind.INPUT]
        numbers = [each for each in fed if each.value.node.kind is Kind.NUMBER]
        self._floats = NumberTable([each for each in numbers if each.term.dtype == torch.float], self._examples, float)
        self._integers = NumberTable([each for each in numbers if each.term.dtype != torch.float], self._examples, int)

    def _find_index_checks(self, nodes: List[Node]) -> List[_IndexCheck]:
        own_nodes = [self.nodes]
        if len(self.variants) > 1:
            own_nodes = [set(ancestors(each.roots())) for each in self.variants]
        checks = []
        for node in nodes:
            for operand, limits in getattr(node, "limits", {}).items():
                users = {variant for variant, own in enumerate(own_nodes) if node in own}
                for position, (variant, value, _) in enumerate(self._tensors):
                    if value is node.operands[operand] and (self.is_whole_step or variant in users):
                        checks.append(_IndexCheck(position, node, limits, users))
        return checks

    def changed_constant(self) -> Optional[Node]:
        """Returns a leaf that is compiled in and has changed since, or ``None``."""
        return next((node for node in self._constants if node.constant is None), None)

    def variant_of(self, plan: Plan) -> Optional[int]:
        """Returns the position of the variant that serves this plan, or ``None``."""
        if plan not in self._served:
            if len(self._served) > 1000:
                self._served.clear()
            self._served[plan] = next((count for count, each in enumerate(self.variants) if each.serves(plan)), None)
        return self._served[plan]

    def inputs(self, slots: Sequence[Optional[Slot]], commits: bool = True) -> List[Tensor]:
        """Returns the inputs of a call with these slots, of which a spare one is ``None``.

        Without ``commits`` all masks are off, so that a whole step changes no weight.
        """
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
        for position, node, limits, users in self._index_checks:
            indices = inputs[position]
            if len(users) < len(self.variants):  # the same input may mean something else to the others
                indices = indices.reshape(len(slots), -1)[[count in users for count in own]].flatten()
            if indices.numel():
                _check_indices(indices, node, limits)
        if self._integers.terms:
            inputs.append(within_32_bits(torch.from_numpy(self._integers.rows(slots, own))))
        floats = [self._floats.rows(slots, own)] if self._floats.terms else []
        if self._is_masked:
            variants = range(len(self.variants))
            floats.append(np.array([[commits and count == variant for variant in variants] for count in own]))
        if floats:
            inputs.append(torch.from_numpy(np.concatenate(floats, axis=1)).float())
        elif not inputs:  # PopTorch builds no program without an input
            inputs.append(torch.zeros(len(slots), 1, dtype=torch.float))
        return inputs

    def trace(
        self, schedule: Schedule, weights: Dict[str, Tensor], inputs: Sequence[Tensor], loss_factor: float
    ) -> Tuple[Tensor, ...]:
        """Makes the torch calls of one micro-batch, and returns the program's outputs. PopTorch traces this."""
        tensors = {each.term: tensor for each, tensor in zip(self._tensors, inputs)}
        # For each number, which input is its table, and which column it has there.
        numbers = {term: (len(self._tensors), count) for count, term in enumerate(self._integers.terms)}
        numbers.update({term: (-1, count) for count, term in enumerate(self._floats.terms)})

        def number(table: int, position: int) -> Tensor:
            row = inputs[table]
            return (row.narrow(1, position, 1) if row.shape[1] > 1 else row).reshape(())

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
    """Joins the micro-batches of one input, in the type that the program takes.

    The largest and smallest values of a wider type, as masks use them, become those of float16. Any other overflow is
    an error.
    """
    try:
        return as_plain(joined(parts, dtype))
    except ValueError:
        if dtype != torch.half:
            raise
    return joined([with_ends_of_float16(as_plain(each)) for each in parts], dtype)


def _rows_of(output: Tensor, form: TensorMetadata, count: int) -> Sequence[Tensor]:
    """Returns a copy of each micro-batch's part of an output.

    PopTorch returns a constant only once, and its own tensors have an attribute that does not pickle.
    """
    if output.numel() == form.size:
        return [torch.empty(form.shape, dtype=form.dtype).copy_(output.view(form.shape))] * count
    return torch.empty((count, *form.shape), dtype=form.dtype).copy_(output.view(count, *form.shape)).unbind()


def _check_indices(indices: Tensor, node: Node, limits: Limits) -> None:
    """Refuses an index that is out of range, for which an IPU would silently take another element."""
    (allowed, ignored), (low, high) = limits, extremes(indices)
    if allowed.start <= low and high < allowed.stop:
        return
    outside = indices[((indices < allowed.start) | (indices >= allowed.stop))].tolist()
    index = next((each for each in outside if each != ignored), None)
    if index is not None:
        raise IndexError(
            f"`{node.name}` gets the index {index}, but takes {allowed.start} to {allowed.stop - 1}. Check the labels"
            f" or the ids against the size of the layer.{quoted(node.line)}"
        )

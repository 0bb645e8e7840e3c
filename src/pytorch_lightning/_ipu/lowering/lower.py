"""Lowers the part of a step's graph that the device computes."""

from functools import partial
from typing import Any, Collection, Dict, List, NamedTuple, Optional, Protocol, Sequence, Set, Tuple, Union

import torch
import torch.nn.functional as F
from torch import Tensor

from ...utilities.exceptions import MisconfigurationException
from ..base.calls import Keywords, bound, substitute, tensors_in
from ..base.errors import quoted
from ..base.private import no_dispatch
from ..tape.derivatives import Derivative, SumOfReplicas
from ..tape.graph import Call, Kind, Node, Operand, Value, ancestors
from . import derivatives, layers, numbers, pointwise, rewrites  # noqa: F401
from .builder import Builder, emit
from .selecting import select_at_masks
from .terms import Term, Terms, Unsupported, needed_for

_MOST_REASONS = 20


class CannotLower(MisconfigurationException):
    """The error for a graph with calls that an IPU cannot make. ``nodes`` lists all of those calls."""

    def __init__(self, reasons: Dict[Call, str]) -> None:
        distinct = dict.fromkeys(f"\n\n{reason}{quoted(node.line)}" for node, reason in reasons.items())
        super().__init__("The step cannot be compiled for the IPU." + "".join(list(distinct)[:_MOST_REASONS]))
        self.nodes = list(reasons)


class Lowered(NamedTuple):
    """One variant of a step as terms. ``lower`` and ``lower_together`` make it."""

    loss: Optional[Term]  #: the float32 scalar that PopART is to derive, if any
    outputs: List[Term]  #: the values that the host gets back
    stores: Dict[str, Term]  #: the weights' new values, by name
    inputs: Dict[Value, Term]  #: the term for each tensor or number that the host sends
    statistics: Set[str]  #: the weights that PopART's batch norm updates by itself

    def terms(self) -> List[Term]:
        """Returns all terms that the variant needs, each after its operands."""
        roots = [*self.outputs, *self.stores.values()]
        if self.loss is not None:
            roots.append(self.loss)
        return needed_for(roots)


class WeightTerms:
    """The terms of the weights, one for each name. All variants of a program share one such table."""

    def __init__(self, trained: Collection[str]) -> None:
        self._trained = trained
        self._terms: Dict[str, Term] = {}

    def term(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Term:
        if name not in self._terms:
            self._terms[name] = Term("weight", [name], shape, dtype)
            self._terms[name].has_gradient = name in self._trained
        return self._terms[name]


class Roots(Protocol):
    """What one way through a step asks the device to compute."""

    @property
    def loss(self) -> Optional[Value]:
        """Returns the value that PopART is to derive, if any."""

    @property
    def outputs(self) -> Sequence[Value]:
        """Returns the values that the host gets back."""

    @property
    def writes(self) -> Dict[str, Value]:
        """Returns the new values of the weights that the step changes, by name."""

    def roots(self) -> List[Value]:
        """Returns all values that the device has to compute."""


def lower(
    variant: Roots, trained: Collection[str], weights: WeightTerms, fuses_norms: bool, is_active: Optional[Term] = None
) -> Lowered:
    """Lowers one variant of a step, or raises ``CannotLower``.

    ``trained`` names the weights to which torch gives a gradient. ``fuses_norms`` allows PopART's own batch norm, which
    moves the running statistics for every micro-batch. If ``is_active`` is given, the weights get a gradient only from
    the micro-batches for which that condition holds.
    """
    loss = variant.loss
    lowering = _Lowering(variant.roots(), weights, is_training=loss is not None, is_active=is_active)
    if fuses_norms and loss is not None:
        lowering.fuse_norms(ancestors([loss]), variant.writes, variant.outputs)
    lowering.run()
    return lowering.result(variant, None if loss is None else lowering.objective(loss, trained))


def lower_together(variants: Sequence[Roots]) -> List[Lowered]:
    """Lowers the variants of a program that has no loss. What they have in common is computed once."""
    lowering = _Lowering([root for variant in variants for root in variant.roots()], WeightTerms(()), is_training=False)
    lowering.run()
    return [lowering.result(variant, None) for variant in variants]


class _Lowering:
    """One pass over the nodes that some roots depend on. Call ``run``, and then ``result`` for each variant."""

    def __init__(
        self, roots: List[Value], weights: WeightTerms, is_training: bool, is_active: Optional[Term] = None
    ) -> None:
        self._roots = set(roots)
        self._nodes = ancestors(roots)
        self._weights = weights
        self._is_active = is_active
        self._builder = Builder(is_training)
        #: The calls whose gradient is a node of the graph, as it is in a whole step.
        self._derived = {node.of for node in self._nodes if isinstance(node, Derivative)}
        #: For each of those calls, the term of each operand, or ``None`` for a constant. Deriving stops there.
        self._operand_terms: Dict[Node, List[Optional[Term]]] = {}
        #: What each value has been lowered to: a term, a constant tensor or a Python number.
        self._values: Dict[Value, Any] = {}
        #: The nodes that take each value, and its position among their operands.
        self._users: Dict[Value, List[Tuple[Any, int]]] = {}
        for node in self._nodes:
            for index, operand in enumerate(node.operands):
                self._users.setdefault(operand, []).append((node, index))
        #: The batch norms that update their statistics by PopART's own operator.
        self._fused: Set[Node] = set()
        self.inputs: Dict[Value, Term] = {}
        self.statistics: Set[str] = set()

    def fuse_norms(self, before_loss: List[Node], writes: Dict[str, Value], outputs: Sequence[Value]) -> None:
        """Chooses the batch norms whose statistics PopART can update, which are those that nothing else uses."""
        for node in before_loss:
            if type(node) is not Call or node.func is not F.batch_norm or node in self._derived:
                continue
            updates_mean_and_variance = len(node.writes) == 2
            if not (updates_mean_and_variance and self._has_fixed_numbers(node)):
                continue
            # The first result is the normalized tensor, and the others are the new statistics.
            pairs = [(node.operands[index], new) for index, new in zip(node.writes, node.results[1:])]
            is_only_user = all(
                len(self._users[old]) == 1 and new not in self._users and new not in outputs for old, new in pairs
            )
            if is_only_user and all(writes.get(old.node.name) is new for old, new in pairs):
                self._fused.add(node)
                self.statistics.update(old.node.name for old, _ in pairs)

    @staticmethod
    def _has_fixed_numbers(node: Node) -> bool:
        """Tells whether all Python numbers of a call are constants, and none is an input of the device."""
        return all(each.node.constant is not None for each in node.operands if each.node.kind is Kind.NUMBER)

    def result(self, variant: Roots, loss: Optional[Term]) -> Lowered:
        stores = {name: self.placed(value) for name, value in variant.writes.items() if name not in self.statistics}
        return Lowered(loss, list(map(self.placed, variant.outputs)), stores, self.inputs, self.statistics)

    def term(self, value: Value) -> Term:
        found = self._values[value]
        return found if isinstance(found, Term) else self._builder.terms.constant(found)

    def objective(self, loss: Value, trained: Collection[str]) -> Term:
        """Returns the loss as a float32 scalar that gives a gradient to every weight in ``trained``.

        An optimizer treats a gradient of zero differently from none. So a weight whose gradient the lowering has cut
        off, as ``floor`` does, is added to the loss with a factor of zero.
        """
        builder = self._builder
        term = self.placed(loss)
        with no_dispatch():
            select_at_masks(term, builder.origins, builder.cutoffs.shields)
        with_gradient = needed_for([term], lambda each: not each.has_gradient)
        cut_off = set(trained) - {each.args[0] for each in with_gradient if each.op == "weight"}
        missed = [node for node in self._nodes if node.kind is Kind.WEIGHT and node.name in cut_off]
        builder.terms.place = term.place  # type: ignore[assignment]
        with builder.building():
            total = builder.tensor(term).reshape(()).float()
            for node in missed:
                total = total + builder.tensor(self._values[node.results[0]]).reshape(-1)[0] * 0
            return builder.term(total)

    def placed(self, value: Value) -> Term:
        """Returns the value's term, or a copy if it is a leaf. Only what a stage computes can be stored or sent."""
        term = self.term(value)
        if term.place is not None:
            return term
        terms = self._builder.terms
        if value in self._users:
            first_user, _ = self._users[value][0]
            terms.place = first_user.place
        else:
            terms.place = value.node.place
        return terms.make("copy", [term], term.shape, term.dtype)

    def run(self) -> None:
        """Lowers every node. It goes on after an unsupported call, so that one error can name them all."""
        terms = self._builder.terms
        reasons: Dict[Call, str] = {}
        for node in self._nodes:
            if not isinstance(node, Call):
                self._values[node.results[0]] = self._leaf(node, node.results[0])
                continue
            terms.place, terms.line, terms.call = node.place, node.line, node
            self._builder.avoids_fused_operators = node in self._derived
            try:
                with self._builder.building():
                    results = self._call(node)
            except Unsupported as reason:
                reasons[node] = f"`{node.name}`: {reason}"
                results = [Term("input", [], value.form.shape, value.form.dtype) for value in node.results]
            self._values.update(zip(node.results, results))
        if reasons:
            raise CannotLower(reasons)

    def _leaf(self, node: Node, value: Value) -> Any:
        """Returns the term of a weight or an input, or the value of a constant."""
        if node.kind is Kind.WEIGHT:
            return self._weights.term(node.name, value.form.shape, value.form.dtype)
        if node.constant is not None:
            return node.constant
        # An input that all its users cast to float16 is sent in that type.
        is_halved = all(user.casts.get(index) == torch.half for user, index in self._users.get(value, ()))
        dtype = torch.half if is_halved and value in self._users else value.form.dtype
        self.inputs[value] = Term("input", [value], value.form.shape, dtype)
        return self.inputs[value]

    def _operand(self, value: Value, needs_gradient: bool) -> Any:
        """Returns what a call gets for a value: a tensor that stands for its term, or the constant."""
        builder = self._builder
        found = self._values[value]
        if not isinstance(found, Term):
            return found.clone() if isinstance(found, Tensor) else found
        if not (needs_gradient and value.form.requires_grad):
            return builder.tensor(builder.terms.detach(found))
        return builder.tensor(self._gated(found))

    def _gated(self, term: Term) -> Term:
        """Lets a weight's gradient through only on this variant's micro-batches. Other terms stay as they are.

        On another variant's micro-batch the gradient may be NaN, and PopART's ``where`` only multiplies it by zero.
        Picking one of two rows sends it to the detached row alone.
        """
        if self._is_active is None or term.op != "weight" or not term.has_gradient:
            return term
        terms, row = self._builder.terms, (1, term.size)
        rows = terms.cat([terms.reshape(terms.detach(term), row), terms.reshape(term, row)], 0)
        index = terms.reshape(terms.make("cast", [self._is_active, torch.int], (), torch.int), [1])
        return terms.reshape(terms.make("index_select", [rows, 0, index], row, term.dtype), term.shape)

    def _unshared_operand(self, value: Value) -> Any:
        """Returns an operand whose term no other call shares, so the gradient that arrives there is this call's."""
        if not value.form.requires_grad:
            return self._operand(value, False)
        with no_dispatch():
            term = self.term(value)
        own = Term("same", [term], term.shape, term.dtype, self._builder.terms.place, self._builder.terms.line)
        own.has_gradient = True
        return self._builder.tensor(own)

    def _call(self, node: Call) -> Sequence[Union[Term, Tensor]]:
        """Lowers one call, and returns a term or a constant tensor for each of its results."""
        builder = self._builder
        needs_gradient = any(value.form.requires_grad for value in node.results)
        # A derivative's first operands are those of its call, whose terms exist already.
        skipped = len(node.of.operands) if isinstance(node, Derivative) else 0
        if node in self._derived:
            operands = [self._unshared_operand(value) for value in node.operands[skipped:]]
            earlier = self._operand_terms.get(node.of, []) if isinstance(node, Derivative) else []
            own = [builder.storage_term(each) if isinstance(each, Tensor) else None for each in operands]
            self._operand_terms[node] = [*earlier, *own]
        else:
            operands = [self._operand(value, needs_gradient) for value in node.operands[skipped:]]
        if isinstance(node, Derivative):
            made = self._derivative(node, operands[:-1])  # the last is a result of the call, and no gradient
        elif isinstance(node, SumOfReplicas):
            made = self._sum_of_replicas(node, operands)
        elif node.is_poptorchs and node.name != "identity_loss" and node not in self._derived:
            return self._poptorch_operation(node, operands)
        else:
            made = self._torch_call(node, operands)
        made = [
            pointwise.rounded(each, value.form.dtype).reshape(value.form.shape)
            for each, value in zip(made, node.results)
        ]
        return [each if builder.storage_term(each) is None else builder.term(each) for each in made]

    def _derivative(self, node: Derivative, gradients: List[Tensor]) -> List[Tensor]:
        """Returns the gradients of a call's wanted operands, given the ``gradients`` of its results."""
        seeds = [(self._values[node.of.results[index]], gradient) for index, gradient in zip(node.given, gradients)]
        ends = self._operand_terms.get(node.of) or [None] * len(node.of.operands)
        found = derivatives.derive(seeds, ends, [ends[index] for index in node.wanted])
        return [
            torch.zeros(value.form.shape, dtype=value.form.dtype) if each is None else each
            for each, value in zip(found, node.results)
        ]

    def _sum_of_replicas(self, node: Call, operands: List[Tensor]) -> List[Tensor]:
        """Sums the parts that are used over all replicas, in one exchange. The others are returned as they are."""
        *parts, share = operands
        used = [index for index, value in enumerate(node.results) if value in self._users or value in self._roots]
        row = torch.cat([parts[index].float().reshape(-1) for index in used]) * share
        sums = emit("sum_of_replicas", [row], row.shape, row.dtype).split([parts[index].numel() for index in used])
        sum_at = dict(zip(used, sums))
        return [sum_at.get(index, part) for index, part in enumerate(parts)]

    def _torch_call(self, node: Call, operands: List[Any]) -> List[Tensor]:
        """Runs a call under the builder, and returns its new tensors followed by those that it changed in place."""
        for index, dtype in node.casts.items():
            operands[index] = pointwise.cast(operands[index], dtype)
        args, kwargs, changed = node.bind(operands)
        if node.name == "identity_loss":
            result = _identity_loss(args[0], reduction=(*args, *kwargs.values())[1])
        elif node.name == "data":
            result = args[0].detach()
        elif node.is_poptorchs:
            result = derivatives.in_plain_operators(node.name, args)
        elif node.func is F.batch_norm and (node in self._fused or self._is_inference_norm(node, kwargs)):
            given = bound(F.batch_norm, args, kwargs)
            input, *statistics = args[:3]
            settings = given["training"], given["momentum"], given["eps"]
            result = layers.fused_batch_norm(input, statistics, given["weight"], given["bias"], *settings)
        elif self._has_fixed_numbers(node):
            result = node.func(*args, **kwargs)
        else:
            result = numbers.call(node.func, node.name, args, kwargs)
        returned = tensors_in(result)
        return [*(returned[position] for position in node.picks), *changed]

    def _is_inference_norm(self, node: Call, kwargs: Keywords) -> bool:
        """Tells whether a batch norm only applies stored statistics and needs no gradient, as PopART's can."""
        is_stored = all(operand.node.kind in (Kind.WEIGHT, Kind.NUMBER) for operand in node.operands[1:])
        has_gradient = self._builder.is_training or node in self._derived
        return not (has_gradient or kwargs["training"]) and is_stored and self._has_fixed_numbers(node)

    def _poptorch_operation(self, node: Call, operands: List[Tensor]) -> List[Term]:
        """Returns the terms for the results of one of PopTorch's own operations, which is traced as it is."""
        terms = self._builder.terms
        given = [
            self._builder.term(pointwise.cast(each, node.casts.get(index, each.dtype)))
            for index, each in enumerate(operands)
        ]
        if node.name == "serializedMatMul":
            given = [_apart_from_update(terms, each) for each in given]
        called = terms.make("poptorch", [partial(_call_poptorch, node), given], (), torch.float)
        return [
            terms.make("item", [called, position], value.form.shape, value.form.dtype)
            for position, value in zip(node.picks, node.results)
        ]


def _identity_loss(loss: Tensor, reduction: Union[int, str]) -> Tensor:
    """Reduces a loss as ``poptorch.identity_loss`` does, without marking it as the one that PopTorch trains."""
    if reduction in (0, "sum"):
        return loss.sum()
    if reduction in (1, "mean"):
        return loss.mean()
    return loss


def _apart_from_update(terms: Terms, operand: Term) -> Term:
    """Returns an operand for a serialized product that PopART cannot trace back to a trained weight.

    PopART would slice the update of a weight, and its state, if only views and casts lay in between. Two slices that
    are joined again stop that, and copy nothing.
    """
    source = operand
    while source.op in ("cast", "permute", "reshape"):
        source = source.operands[0]
    if source.op != "weight" or not source.has_gradient or operand.size < 2:
        return operand
    dim = operand.shape.index(max(operand.shape))
    halves = range(operand.shape[dim] // 2), range(operand.shape[dim] // 2, operand.shape[dim])
    return terms.cat([terms.slice(operand, dim, half) for half in halves], dim)


def _call_poptorch(node: Call, operands: List[Tensor]) -> List[Tensor]:
    args, kwargs = substitute(node.arguments, Operand, lambda operand: operands[operand.index])
    return tensors_in(node.func(*args, **kwargs))

"""Lowers the part of a step's graph that the device computes."""

from functools import partial
from typing import Any, Collection, Dict, List, NamedTuple, Optional, Protocol, Sequence, Set

import torch
import torch.nn.functional as F
from torch import Tensor

from ...utilities.exceptions import MisconfigurationException
from ..base.calls import bound, substitute, tensors_in
from ..base.errors import quoted
from ..base.private import no_dispatch
from ..tape.derivatives import Derivative, SumOfReplicas
from ..tape.graph import Call, Kind, Node, Operand, Value, ancestors
from . import derivatives, layers, numbers, pointwise, rewrites  # noqa: F401
from .builder import Builder, emit
from .terms import Term, Terms, Unsupported, needed_for

_MOST_LINES = 20


class CannotLower(MisconfigurationException):
    def __init__(self, reasons: Dict[Call, str]) -> None:
        distinct = dict.fromkeys(f"\n\n{reason}{quoted(node.line)}" for node, reason in reasons.items())
        super().__init__("The step cannot be compiled for the IPU." + "".join(list(distinct)[:_MOST_LINES]))
        self.nodes = list(reasons)


class Lowered(NamedTuple):
    loss: Optional[Term]
    outputs: List[Term]
    stores: Dict[str, Term]  #: the weights' new values
    inputs: Dict[Value, Term]
    statistics: Set[str]  #: the weights that PopART's batch norm updates by itself

    def terms(self) -> List[Term]:
        return needed_for([*([] if self.loss is None else [self.loss]), *self.outputs, *self.stores.values()])


class Weights:
    """The terms of the weights, which all parts of a program share."""

    def __init__(self, trained: Collection[str]) -> None:
        self._trained, self._terms = trained, {}  # type: ignore[var-annotated]

    def term(self, name: str, shape: Any, dtype: torch.dtype) -> Term:
        if name not in self._terms:
            self._terms[name] = Term("weight", [name], shape, dtype)
            self._terms[name].has_gradient = name in self._trained
        return self._terms[name]


class Wishes(Protocol):
    """What one way through a step asks of the device."""

    @property
    def loss(self) -> Optional[Value]: ...

    @property
    def outputs(self) -> Sequence[Value]: ...

    @property
    def writes(self) -> Dict[str, Value]: ...

    def roots(self) -> List[Value]: ...


def lower(
    wishes: Wishes, trained: Collection[str], weights: Weights, fuses_norms: bool, is_active: Optional[Term] = None
) -> Lowered:
    """``trained`` are the weights that torch gives a gradient.

    With ``fuses_norms``, every micro-batch is to move the running statistics. With ``is_active``, the weights get a
    gradient only from the micro-batches for which that holds.
    """
    loss = wishes.loss
    lowering = _Lowering(wishes.roots(), weights, is_training=loss is not None, is_active=is_active)
    if fuses_norms and loss is not None:
        lowering.fuse_norms(ancestors([loss]), wishes.writes, wishes.outputs)
    lowering.run()
    return lowering.result(wishes, None if loss is None else lowering.objective(loss, trained))


def lower_together(variants: Sequence[Wishes]) -> List[Lowered]:
    """For a program without a loss. What the variants have in common is computed once."""
    lowering = _Lowering([root for wishes in variants for root in wishes.roots()], Weights(()), is_training=False)
    lowering.run()
    return [lowering.result(wishes, None) for wishes in variants]


class _Lowering:
    def __init__(
        self, roots: List[Value], weights: Weights, is_training: bool, is_active: Optional[Term] = None
    ) -> None:
        self._is_active = is_active
        nodes = self._nodes = ancestors(roots)
        self._roots, self._weights, self._builder = {*roots}, weights, Builder(is_training)
        self._derived = {node.of for node in nodes if isinstance(node, Derivative)}
        self._ends: Dict[Node, List[Any]] = {}  # for each of those, its own term for each operand with a gradient
        self._values: Dict[Value, Any] = {}  # a term, a constant tensor or a Python number
        self._users: Dict[Value, List[Any]] = {}
        for node in nodes:
            for index, operand in enumerate(node.operands):
                self._users.setdefault(operand, []).append((node, index))
        self._fused: Set[Node] = set()
        self.inputs: Dict[Value, Term] = {}
        self.statistics: Set[str] = set()

    def fuse_norms(self, before_loss: List[Node], writes: Dict[str, Value], outputs: Sequence[Value]) -> None:
        """PopART updates the statistics itself, if one call alone uses them."""
        for node in before_loss:
            is_norm = type(node) is Call and node.func is F.batch_norm and node not in self._derived
            if isinstance(node, Call) and is_norm and len(node.writes) == 2 and self._is_fixed(node):
                pairs = [(node.operands[index], new) for index, new in zip(node.writes, node.results[1:])]
                is_alone = all(
                    len(self._users[old]) == 1 and new not in self._users and new not in outputs for old, new in pairs
                )
                if is_alone and all(writes.get(old.node.name) is new for old, new in pairs):
                    self._fused.add(node)
                    self.statistics.update(old.node.name for old, _ in pairs)

    @staticmethod
    def _is_fixed(node: Node) -> bool:
        return all(each.node.constant is not None for each in node.operands if each.node.kind is Kind.NUMBER)

    def result(self, wishes: Wishes, loss: Optional[Term]) -> Lowered:
        stores = {name: self.placed(value) for name, value in wishes.writes.items() if name not in self.statistics}
        return Lowered(loss, list(map(self.placed, wishes.outputs)), stores, self.inputs, self.statistics)

    def term(self, value: Value) -> Term:
        found = self._values[value]
        return found if isinstance(found, Term) else self._builder.terms.constant(found)

    def objective(self, loss: Value, trained: Collection[str]) -> Term:
        """An optimizer tells a gradient of zero from none. So a weight that only ``floor`` uses gets one."""
        builder, term = self._builder, self.placed(loss)
        reached = {
            each.args[0] for each in needed_for([term], lambda each: not each.has_gradient) if each.op == "weight"
        }
        missed = [node for node in self._nodes if node.kind is Kind.WEIGHT and node.name in {*trained} - reached]
        builder.terms.place = term.place  # type: ignore[assignment]
        with builder.building():
            total = builder.tensor(term).reshape(()).float()
            for node in missed:
                total = total + builder.tensor(self._values[node.results[0]]).reshape(-1)[0] * 0
            return builder.term(total)

    def placed(self, value: Value) -> Term:
        """A term that is computed in some stage, so that it can be stored or sent."""
        term, terms = self.term(value), self._builder.terms
        if term.place is not None:
            return term
        users = self._users.get(value)
        terms.place = users[0][0].place if users else value.node.place
        return terms.make("copy", [term], term.shape, term.dtype)

    def run(self) -> None:
        terms, reasons = self._builder.terms, {}
        for node in self._nodes:
            if not isinstance(node, Call):
                self._values[node.results[0]] = self._leaf(node, node.results[0])
                continue
            terms.place, terms.line, self._builder.spells_out = node.place, node.line, node in self._derived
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
        if node.kind is Kind.WEIGHT:
            return self._weights.term(node.name, value.form.shape, value.form.dtype)
        if node.constant is not None:
            return node.constant
        is_halved = all(user.casts.get(index) == torch.half for user, index in self._users.get(value, ()))
        dtype = torch.half if is_halved and value in self._users else value.form.dtype
        self.inputs[value] = Term("input", [value], value.form.shape, dtype)
        return self.inputs[value]

    def _operand(self, value: Value, needs_gradient: bool) -> Any:
        found, builder = self._values[value], self._builder
        if not isinstance(found, Term):
            return found.clone() if isinstance(found, Tensor) else found
        if not (needs_gradient and value.form.requires_grad):
            return builder.tensor(builder.terms.detach(found))
        return builder.tensor(self._gated(found))

    def _gated(self, term: Term) -> Term:
        """On another path's micro-batch the gradient may be NaN. PopART's ``where`` would multiply that by zero.

        Picking one of two rows sends it to the detached row alone.
        """
        if self._is_active is None or term.op != "weight" or not term.has_gradient:
            return term
        terms, row = self._builder.terms, (1, term.size)
        rows = terms.cat([terms.reshape(terms.detach(term), row), terms.reshape(term, row)], 0)
        index = terms.reshape(terms.make("cast", [self._is_active, torch.int], (), torch.int), [1])
        return terms.reshape(terms.make("index_select", [rows, 0, index], row, term.dtype), term.shape)

    def _with_own_term(self, value: Value) -> Any:
        """No other call shares it, so the gradient that arrives there is this call's."""
        if not value.form.requires_grad:
            return self._operand(value, False)
        with no_dispatch():
            term = self.term(value)
        own = Term("same", [term], term.shape, term.dtype, self._builder.terms.place, self._builder.terms.line)
        own.has_gradient = True
        return self._builder.tensor(own)

    def _call(self, node: Call) -> List[Any]:
        builder = self._builder
        needs_gradient = any(value.form.requires_grad for value in node.results)
        count = len(node.of.operands) if isinstance(node, Derivative) else 0
        operands = [
            self._with_own_term(value) if node in self._derived else self._operand(value, needs_gradient)
            for value in node.operands[count:]
        ]
        if node in self._derived:
            ends = [builder.memory_of(each) if isinstance(each, Tensor) else None for each in operands]
            self._ends[node] = [*self._ends.get(getattr(node, "of", None), ()), *ends]  # type: ignore[arg-type]
        if isinstance(node, Derivative):
            made = self._derivative(node, operands[:-1])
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
        return [each if builder.memory_of(each) is None else builder.term(each) for each in made]

    def _derivative(self, node: Derivative, gradients: List[Tensor]) -> List[Tensor]:
        seeds = [(self._values[node.of.results[index]], gradient) for index, gradient in zip(node.given, gradients)]
        ends = self._ends.get(node.of) or [None] * len(node.of.operands)
        found = derivatives.derive(seeds, ends, [ends[index] for index in node.wanted])
        return [
            torch.zeros(value.form.shape, dtype=value.form.dtype) if each is None else each
            for each, value in zip(found, node.results)
        ]

    def _sum_of_replicas(self, node: Call, operands: List[Tensor]) -> List[Tensor]:
        """One exchange for all the results that are used."""
        *parts, share = operands
        used = [index for index, value in enumerate(node.results) if value in self._users or value in self._roots]
        row = torch.cat([parts[index].float().reshape(-1) for index in used]) * share
        sums = emit("sum_of_replicas", [row], row.shape, row.dtype).split([parts[index].numel() for index in used])
        return [dict(zip(used, sums)).get(index, part) for index, part in enumerate(parts)]

    def _torch_call(self, node: Call, operands: List[Any]) -> List[Tensor]:
        for index, dtype in node.casts.items():
            operands[index] = pointwise.cast(operands[index], dtype)
        args, kwargs, changed = node.bind(operands)
        if node.name == "identity_loss":
            reduction = (*args, *kwargs.values())[1]
            result = (
                args[0].sum() if reduction in (0, "sum") else args[0].mean() if reduction in (1, "mean") else args[0]
            )
        elif node.name == "data":
            result = args[0].detach()
        elif node.is_poptorchs:
            result = derivatives.in_plain_operators(node.name, args)
        elif node.func is F.batch_norm and (node in self._fused or self._is_inference_norm(node, kwargs)):
            given = bound(F.batch_norm, args, kwargs)
            settings = given["training"], given["momentum"], given["eps"]
            result = layers.fused_batch_norm(args[0], list(args[1:3]), given["weight"], given["bias"], *settings)
        elif self._is_fixed(node):
            result = node.func(*args, **kwargs)
        else:
            result = numbers.call(node.func, node.name, args, kwargs)
        returned = tensors_in(result)
        return [*(returned[position] for position in node.picks), *changed]

    def _is_inference_norm(self, node: Call, kwargs: Any) -> bool:
        is_stored = all(operand.node.kind in (Kind.WEIGHT, Kind.NUMBER) for operand in node.operands[1:])
        has_gradient = self._builder.is_training or node in self._derived
        return not (has_gradient or kwargs["training"]) and is_stored and self._is_fixed(node)

    def _poptorch_operation(self, node: Call, operands: List[Tensor]) -> List[Term]:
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


def _apart_from_update(terms: Terms, operand: Term) -> Term:
    """PopART would slice the update of a weight, and its state, if only views and casts lay in between.

    Two slices that are joined again stop it, and copy nothing.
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

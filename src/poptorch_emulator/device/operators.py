"""Holds a graph to the operator table: reports its faulty forms, and has it compute what PopTorch would."""

from functools import partial
from typing import Any, Callable, List, Set, Tuple

import torch
from torch import Tensor

from ..errors import warn_of_difference, warn_of_failure
from .forms import Call, Form, Verdict
from .gradient_flow import GradientFlow
from .graph import Graph, Node, Value, substitute
from .host_call import HostCall
from .operator_table import REAL_FUNCTIONS

_WITHOUT_HALF_KERNEL = {*REAL_FUNCTIONS.split(), "ceil", "floor", "round"}


def apply_forms(graph: Graph, flow: GradientFlow) -> None:
    unfolded, nodes = set(graph.unfolded()), []
    used = {value for node in graph.nodes for value in node.reads}.union(graph.outputs)
    reported: Set[Tuple[str, str]] = set()
    for node in graph.nodes:
        for form in node.forms if node in unfolded else ():
            is_unused = form.only_if_used is not None and node.outputs[form.only_if_used] not in used
            if is_unused or (form.only_in_gradient and not flow.passes(node)):
                continue
            if form.only_for_values is None:
                _report_once(form, node.location, reported)
            else:
                nodes.append(_value_check(node, form, partial(_report_once, form, node.location, reported)))
            if form.instead is not None:
                node.instead = _computing(node, form.instead)
        nodes.append(node)
    graph.nodes = nodes


def warn_of_untraceable(graph: Graph) -> None:
    """Before anything is dropped from the graph."""
    reported: Set[Tuple[str, str]] = set()
    for node in graph.nodes:
        for form in [form for form in node.forms if form.verdict is Verdict.UNTRACEABLE]:
            node.forms.remove(form)
            _report_once(form, node.location, reported)


def warn_of_half_constants(graph: Graph) -> None:
    """PopTorch folds constants with the CPU's kernels, and torch 2.0.1 has few for float16."""
    unfolded = set(graph.unfolded())
    for node in graph.nodes:
        if node not in unfolded and node.name in _WITHOUT_HALF_KERNEL and node.reads[0].dtype == torch.half:
            warn_of_failure(node.location, f"cannot fold aten::{node.name} of a float16 constant", "Use float32 there.")


def _report_once(form: Form, location: str, reported: Set[Tuple[str, str]]) -> None:
    if (form.what, location) not in reported:
        (warn_of_difference if form.verdict is Verdict.WRONG else warn_of_failure)(location, form.what, form.way_out)
        reported.add((form.what, location))


def _computing(node: Node, instead: Callable[[Call], Any]) -> Callable:
    def compute(*args: Any, **kwargs: Any) -> Any:
        call = Call.of_operator(node.op, args, kwargs)  # type: ignore[arg-type]
        result = instead(call)
        return (call.x if call.out is None else call.out).copy_(result) if node.writes else result

    return compute


def _value_check(node: Node, form: Form, report: Callable[[], None]) -> Node:
    def check(*tensors: Tensor) -> Tuple[Tensor, ...]:
        supply = iter(tensors)
        call = Call.of_operator(op, *substitute(arguments, Value, lambda _: next(supply)))  # type: ignore[arg-type]
        if form.only_for_values is not None and form.only_for_values(call):
            report()
        return ()

    op, arguments = node.op, (node.args, node.kwargs)
    reads: List[Value] = node.reads
    return Node(HostCall(check), tuple(reads), {}, [], True, [], node.location, node.placement)

"""Says in words what a program computes, and what the host finishes from its results."""

from typing import Iterable

from ..tape.graph import ancestors
from ..tape.plan import Plan
from ..tape.printing import GraphPrinter
from .code import Code


def describe(title: str, code: Code, plans: Iterable[Plan]) -> str:
    """Returns the text for one program. ``plans`` are those of the steps that it has been compiled for."""
    printer, lines, plans = GraphPrinter(), [title], list(dict.fromkeys(plans))
    for position, variant in enumerate(code.variants):
        nodes = ancestors(variant.roots())
        lines.append("On the device:" if len(code.variants) == 1 else f"On the device, path {position + 1}:")
        lines += printer.lines(nodes)
        if variant.loss is not None:
            lines.append(f"  PopART derives {printer.name(variant.loss)}, and updates {len(variant.trained)} weights")
        lines += [f"  {name} becomes {printer.name(value)}" for name, value in variant.writes.items()]
        lines.append(f"  The host gets {', '.join(map(printer.name, variant.outputs)) or 'nothing'}")
        computed = {value for node in nodes for value in node.results}
        wanted = [value for plan in plans if code.variant_of(plan) == position for value in plan.wanted]
        on_host = printer.lines(ancestors(wanted, computed.__contains__))
        if on_host:
            lines += ["On the host, from those results:", *on_host]
    return "\n".join(lines)

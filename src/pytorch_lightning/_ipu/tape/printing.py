"""Prints a graph, with each call under the line of the user's code that has made it."""

import linecache
import os
from typing import Any, Dict, Iterable, List, Optional

from ..base.calls import substitute
from ..base.errors import Line
from .graph import Call, Kind, Node, Operand, TensorMetadata, Value


class _Text(str):
    """A string that is printed without quotes among a call's arguments."""

    def __repr__(self) -> str:
        return str(self)


class GraphPrinter:
    """Numbers the values as it meets them, so that several parts of one graph can refer to each other."""

    def __init__(self) -> None:
        self._numbers: Dict[Value, int] = {}

    def name(self, value: Value) -> str:
        """Returns a weight's name, a constant number, or else a label such as ``%3``."""
        node = value.node
        if node.kind is Kind.WEIGHT:
            return node.name
        if node.kind is Kind.NUMBER and node.constant is not None:
            return repr(node.constant)
        return f"%{self._numbers.setdefault(value, len(self._numbers))}"

    def lines(self, nodes: Iterable[Node]) -> List[str]:
        """Returns a line for each node, and one for each line of the user's code.

        Weights and constant numbers get none.
        """
        lines: List[str] = []
        source: Optional[Line] = None
        for node in nodes:
            if node.kind is Kind.WEIGHT or (node.kind is Kind.NUMBER and node.constant is not None):
                continue
            if node.line is not None and node.line != source:
                source = node.line
                text = linecache.getline(source.file, source.number).strip()
                lines.append(f"  {os.path.basename(source.file)}:{source.number}  {text}")
            results = ", ".join(f"{self.name(value)}: {_type_of(value.form)}" for value in node.results)
            lines.append(f"    {results} = {self._expression(node)}")
        return lines

    def _expression(self, node: Node) -> str:
        if not isinstance(node, Call):
            return "constant" if node.constant is not None else f"{node.kind.value} from the host"
        arguments: Any = node.arguments or (tuple(map(Operand, range(len(node.operands)))), {})
        args, kwargs = substitute(arguments, Operand, lambda each: _Text(self.name(node.operands[each.index])))
        given = [*map(repr, args), *(f"{key}={each!r}" for key, each in kwargs.items() if each is not None)]
        return f"{node.name}({', '.join(given)})"


def _type_of(form: TensorMetadata) -> str:
    return f"{str(form.dtype).replace('torch.', '')}{list(form.shape)}"

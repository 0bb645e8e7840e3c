"""Turns a graph into a straight-line Python function. Nothing of the user's enters its source as text."""

from typing import Any, Callable, Dict, List, Sequence

from torch import Tensor

from .graph import Graph, Node, Value
from .heap import SLACK, Heap
from .host_call import SUM_OF_REPLICAS

Program = Callable[[Sequence[Tensor], Sequence[Tensor]], List[Tensor]]


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.namespace: Dict[str, Any] = {}
        self.lines: List[str] = []
        self._graph = graph

    def literal(self, value: Any) -> str:
        if isinstance(value, Value):
            return f"v{value.index}"
        if isinstance(value, (list, tuple)) and any(isinstance(item, Value) for item in value):
            return f"[{', '.join(map(self.literal, value))}]"
        name = f"c{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def write_node(self, node: Node) -> None:
        arguments = [*map(self.literal, node.args), *(f"{key}={self.literal(v)}" for key, v in node.kwargs.items())]
        targets = ["_" if value is None else self.literal(value) for value in node.outputs]
        target = f"[{', '.join(targets)}]" if node.returns_sequence else targets[0]
        if node.op is SUM_OF_REPLICAS:
            self.lines.append(f"{target} = yield {arguments[0]}")
            return
        # `_op` is the operator without its Python wrapper.
        self.lines.append(f"{target} = {self.literal(getattr(node.op, '_op', node.op))}({', '.join(arguments)})")

    def write_body(self, heap: Heap) -> None:
        graph = self._graph
        written = graph.written_storages()
        for value, constant in graph.constants.items():
            if value.storage in written:  # each run starts from the compiled value
                self.lines.append(f"{self.literal(value)} = {self.literal(constant)}.clone()")
            else:
                self.namespace[self.literal(value)] = constant
        unnoted = 0  # the bytes that have been allocated since the heap was last told
        for node, spent in zip(graph.nodes, graph.spent_values()):
            self.write_node(node)
            if spent:
                self.lines.append("del " + ", ".join(map(self.literal, spent)))
            unnoted += 0 if node.is_view or "out" in node.kwargs else sum(value.size for value in node.results)
            if unnoted >= SLACK:
                self.lines.append(f"{self.literal(heap.note)}({unnoted})")
                unnoted = 0


def generate(graph: Graph, heap: Heap) -> Program:
    """The result takes the inputs and the weights, in the graph's order, and returns the outputs.

    With reductions across replicas it is a generator, which yields its part of each and is sent the sum.
    """

    def names(values: Any) -> str:
        return f"[{', '.join(f'v{value.index}' for value in values)}]"

    writer = _Writer(graph)
    writer.lines += [f"{names(graph.inputs)} = inputs", f"{names(graph.weights.values())} = weights"]
    writer.write_body(heap)
    writer.lines.append(f"return {names(graph.outputs)}")
    source = "def program(inputs, weights):\n" + "".join(f"    {line}\n" for line in writer.lines)
    exec(compile(source, "<emulated IPU program>", "exec"), writer.namespace)
    return writer.namespace.pop("program")


def draws_random_numbers(graph: Graph) -> bool:
    return any(node.is_random for node in graph.nodes)

"""Gathers what the micro-batches of one call return, as the output mode asks."""

from typing import TYPE_CHECKING, Dict, List, Optional, Sequence

import torch
from torch import Tensor

from ..enums import OutputMode
from ..errors import Error, warn_of_difference
from .dtypes import visible_dtype
from .graph import Graph

if TYPE_CHECKING:
    from ..options import Options


def constant_outputs(graph: Graph) -> List[int]:
    """The positions of the outputs that PopTorch works out while compiling, and keeps on the host."""
    varying = {value.storage for value in (*graph.inputs, *graph.weights.values(), *graph.from_subgraphs)}
    varying.update(value.storage for node in graph.unfolded() for value in (*node.results, *node.writes))
    return [index for index, value in enumerate(graph.outputs) if value.storage not in varying]


def warn_of_unbatched(
    graph: Graph, shapes: Dict[int, torch.Size], inputs: Sequence[Tensor], options: "Options"
) -> None:
    """Warns of the constant outputs that seem to have a row per sample: torch would return the whole batch's."""
    steps = options.device_iterations * options.Training.gradient_accumulation
    if options.replication_factor == 1 and (steps == 1 or options.output_mode == OutputMode.Final):
        return
    origins = {**graph.origins, **{value: node.location for node in graph.nodes for value in node.results}}
    for index, shape in shapes.items():
        if shape and any(shape[:1] == tensor.shape[:1] for tensor in inputs):
            warn_of_difference(
                origins.get(graph.outputs[index], ""),
                "returns this output once, and not once per micro-batch, since it depends on constants alone",
                "Build it on the host, or from an input's values.",
            )


def check_period(mode: int, period: int, device_iterations: int) -> None:
    if mode == OutputMode.EveryN and device_iterations % period:
        raise Error(
            f"The output return period ({period}) must divide the device iterations ({device_iterations}). Change one."
        )


class OutputStream:
    def __init__(self, mode: int, period: int, replicas: int) -> None:
        self._mode, self._period, self._replicas = mode, period, replicas
        self._parts: List[Tensor] = []

    def add(self, tensor: Tensor, iteration: int, replica: int) -> None:
        """Takes a tensor that nothing changes afterwards."""
        if self._mode == OutputMode.All or (self._mode == OutputMode.EveryN and (iteration + 1) % self._period == 0):
            self._parts.append(tensor)
        elif self._mode != OutputMode.EveryN:
            earlier: Optional[Tensor] = self._parts[replica] if replica < len(self._parts) else None
            if earlier is None:
                self._parts.append(tensor)
            else:
                self._parts[replica] = earlier + tensor if self._mode == OutputMode.Sum else tensor

    def result(self) -> Tensor:
        first = self._parts[0]
        if len(self._parts) == 1:
            return first.to(visible_dtype(first.dtype), copy=True, memory_format=torch.contiguous_format)
        joined = torch.cat(self._parts) if first.dim() else torch.stack(self._parts)
        return joined.to(visible_dtype(first.dtype)).contiguous()


class ConstantStream(OutputStream):
    """One copy, whatever the mode and the number of micro-batches."""

    def add(self, tensor: Tensor, iteration: int, replica: int) -> None:
        self._parts = [tensor]

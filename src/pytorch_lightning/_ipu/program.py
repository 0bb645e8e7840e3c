"""One step, compiled for one kind of batch."""

import threading
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

from .data.batches import HostBatch
from .imports import import_poptorch
from .optim.twin import Recipe, Twin
from .options import Geometry
from .tracing.guards import Source
from .tracing.step import Root, Trace
from .weights import Weights

_COMPILING = threading.RLock()  # a process has one PopTorch tracer, and one current block


class Program:
    def __init__(self, weights: Weights, options: Any, optimizer: Any, recipe: Optional[Recipe]) -> None:
        """Without a recipe the program only evaluates."""
        poptorch = import_poptorch()
        self.generation, self.recipe, self.geometry = weights.generation, recipe, Geometry.of(options)
        self.slots = self.geometry.micro_batches
        self.has_trained = False
        self.signature: Any = None
        self.live: List[Source] = []
        self.trace: Trace
        self._on_trace: Callable
        self._positions = np.arange(self.slots, dtype=np.int32)
        self._indices = self._positions.copy()
        self._index_tensor = torch.from_numpy(self._indices)
        root = Root()
        vars(root)["on_trace"] = lambda *args: self._on_trace(*args)
        with torch.inference_mode(False):
            parameters = weights.build_root(root, set(() if recipe is None else recipe.trained))
            self.twin = None if recipe is None else Twin(optimizer, recipe, parameters)
        if self.twin is None:
            self.executor = poptorch.inferenceModel(root, options)
        else:
            self.executor = poptorch.trainingModel(root, options, self.twin.optimizer)

    def was_built_for(self, weights: Weights, optimizer: Any, recipe: Optional[Recipe]) -> bool:
        is_same_recipe = self.recipe is recipe or self.recipe == recipe
        is_same_optimizer = self.twin is None or (self.twin.host is optimizer and is_same_recipe)
        return self.generation == weights.generation and is_same_optimizer

    def compile(self, on_trace: Callable[[Dict[str, Tensor], Sequence[Tensor]], Tuple], inputs: List[Tensor]) -> None:
        self._on_trace = on_trace
        with _COMPILING, torch.inference_mode(False), torch.set_grad_enabled(self.twin is not None):
            self.executor.compile(*inputs)

    @property
    def changes_weights(self) -> bool:
        return self.twin is not None or bool(self.trace.changed_weights)

    @property
    def counted_per_call(self) -> Dict[str, int]:
        """What a call adds to the batch counters, which the device cannot advance."""
        steps = self.geometry.device_iterations * self.geometry.accumulation
        return {name: count * steps for name, count in self.trace.counted.items() if self.twin is not None}

    def inputs(self, batch: HostBatch, start: int, stop: int, first_index: int) -> List[Tensor]:
        tensors = batch.tensors(start, stop, self.slots)
        np.add(self._positions, (first_index + start) % 2**30, out=self._indices)
        tensors.append(self._index_tensor)
        for source in self.live:
            number = source.read()
            tensors.append(torch.full((self.slots,), number, dtype=torch.int if type(number) is int else torch.float))
        return tensors

    def fits_batch(self, batch: HostBatch, index: int) -> bool:
        return batch.signature(index) == self.signature and self._has_same_text(batch, index)

    def fits_state(self) -> bool:
        return self.trace.guards.hold() and (not self.live or all(is_number(source.read()) for source in self.live))

    def takes_until(self, batch: HostBatch, start: int) -> int:
        """The end of the run of micro-batches that one call can take."""
        stop = min(batch.alike_until(start), start + self.slots)
        if self.trace.fixed_text:
            return next((index for index in range(start, stop) if not self._has_same_text(batch, index)), stop)
        return stop

    def _has_same_text(self, batch: HostBatch, index: int) -> bool:
        return all(batch[index].leaves[position] == text for position, text in self.trace.fixed_text.items())


def is_number(value: Any) -> bool:
    return isinstance(value, float) or (type(value) is int and abs(value) < 2**31)

"""A compiled program, and the PopTorch executor that it is made from."""

import os
import threading
from tempfile import TemporaryDirectory
from typing import Any, Callable, Dict, List, Optional, Tuple

import torch
from torch import Tensor, nn

from ..base import tuning
from ..base.imports import import_poptorch
from ..base.modes import with_torch_functions
from ..base.options import Geometry
from ..lowering.stages import Schedule
from ..update.twin import Recipe, Twin
from .code import Code
from .factories import sparing_other_threads
from .instances import LoneExecutor, is_under_poprun, started_popdist
from .weights import Weights

_COMPILING = threading.RLock()  # a process has one PopTorch tracer, and one current block


class _Root(nn.Module):
    """The module that PopTorch wraps. It holds mirrors of the weights, and hands its one call to ``tracers``."""

    def forward(self, *inputs: Tensor) -> Tuple[Tensor, ...]:
        return vars(self)["tracers"][0]({**dict(self.named_parameters()), **dict(self.named_buffers())}, inputs)


class UncompiledExecutor:
    """A PopTorch executor with the mirrors of the weights, before it has any code to trace.

    With a recipe it is a training executor, whose ``twin`` follows the user's optimizer. Without one it is an inference
    executor.
    """

    def __init__(
        self, weights: Weights, options: Any, optimizer: Any, recipe: Optional[Recipe], code: Optional[Code]
    ) -> None:
        poptorch = import_poptorch()
        self.generation, self.recipe = weights.generation, recipe
        self.weight_names = set(weights.tensors)
        #: The user's parameters, by the names that they have now. Pruning renames them.
        self.tensors = {name: each for name, each in weights.tensors.items() if isinstance(each, nn.Parameter)}
        #: Gets the function that the root's ``forward`` calls, once there is a program.
        self.tracers: List[Callable] = []
        root = _Root()
        vars(root)["tracers"] = self.tracers
        with torch.inference_mode(False):
            trained = set(() if recipe is None else recipe.trained)
            used = set() if code is None else code.weight_names
            # An inference program can change only buffers.
            parameters = weights.build_root(root, trained, used, as_buffers=code is not None and code.is_whole_step)
            self.twin = None if recipe is None else Twin(optimizer, recipe, parameters)
        self.folder = _keep_large_weights_apart(root, options)
        if self.twin is None:
            self.executor = poptorch.inferenceModel(root, options)
        else:
            self.executor = poptorch.trainingModel(root, options, self.twin.optimizer)
        if is_under_poprun():
            started_popdist()
            if options.Distributed.numProcesses == 1:
                self.executor = LoneExecutor(self.executor)


def _keep_large_weights_apart(root: nn.Module, options: Any) -> Optional[TemporaryDirectory]:
    """Has PopART keep the weights in a file if they are too large for its model, and returns that file's folder.

    The folder lasts as long as it is referred to.
    """
    size = sum(each.numel() * each.element_size() for each in (*root.parameters(), *root.buffers()))
    if size <= tuning.MOST_WEIGHT_BYTES or "saveInitializersToFile" in options._Popart.options:
        return None
    folder = TemporaryDirectory(prefix="ipu-weights-")
    options._Popart.set("saveInitializersToFile", os.path.join(folder.name, "weights.onnx"))
    return folder


class Program:
    """One ``Code`` together with the executor that runs it.

    A ``ProgramCache`` makes it, and the ``Device`` compiles, runs and destroys it. It fits one geometry, one generation
    of the weights and, if PopART makes its update, one recipe of the optimizer.
    """

    def __init__(self, uncompiled: UncompiledExecutor, code: Code, schedule: Schedule, loss_factor: float) -> None:
        self.executor, self.twin = uncompiled.executor, uncompiled.twin
        self.tensors: Dict[str, Tensor] = dict(uncompiled.tensors)
        self.recipe, self._generation, self._folder = uncompiled.recipe, uncompiled.generation, uncompiled.folder
        self.code, self.weight_names = code, code.weight_names
        self.geometry = Geometry.of(uncompiled.executor.options)
        trained = code.trained.intersection(() if uncompiled.recipe is None else uncompiled.recipe.trained)
        #: The names of the weights that a call may change.
        self.changed_weights = trained.union(*(variant.writes for variant in code.variants))
        self.trains = self.twin is not None or code.is_whole_step
        self.has_trained = False  #: whether its optimizer may still have the state of earlier calls
        self.is_checked = False  #: whether it has had its first call, which is the one to compare with the host
        self._former_kind: Optional[type] = None  # the class of the optimizer that it has been released from
        uncompiled.tracers.append(lambda weights, inputs: code.trace(schedule, weights, inputs, loss_factor))

    def compile(self, inputs: List[Tensor]) -> None:
        """Has PopTorch trace and compile the code, whatever modes of torch the caller is in."""
        is_native = self.twin is not None
        gradients = torch.enable_grad() if is_native else torch.no_grad()
        with _COMPILING, sparing_other_threads(), with_torch_functions(), torch.inference_mode(False), gradients:
            self.executor.compile(*inputs)

    def is_outdated(self, weights: Weights) -> bool:
        """Tells whether the weights or a compiled constant have changed, so that no step will match it again."""
        return self._generation != weights.generation or self.code.changed_constant() is not None

    def follows(self, optimizer: Any, recipe: Optional[Recipe]) -> bool:
        """Tells whether the program makes this optimizer's update. An inference program suits any optimizer."""
        if self.twin is None:
            return True
        is_its_own = self.twin.host is optimizer or (self.twin.host is None and self._former_kind is type(optimizer))
        return is_its_own and (self.recipe is recipe or self.recipe == recipe)

    @property
    def can_serve_later_runs(self) -> bool:
        """Tells whether it may be kept. A whole step's buffers, and PopART's own loss scale, belong to one run."""
        return not (self.code.is_whole_step or (self.recipe is not None and self.recipe.adapts_loss_scaling))

    def release_optimizer(self) -> None:
        """Frees the program for another optimizer of the same class and recipe."""
        if self.twin is not None and self.twin.host is not None:
            self._former_kind, self.twin.host = type(self.twin.host), None

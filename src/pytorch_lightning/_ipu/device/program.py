"""A step's code, compiled."""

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
    """What PopTorch wraps. It holds mirrors of the weights, and hands its one call to ``tracers``."""

    def forward(self, *inputs: Tensor) -> Tuple[Tensor, ...]:
        return vars(self)["tracers"][0]({**dict(self.named_parameters()), **dict(self.named_buffers())}, inputs)


class UncompiledExecutor:
    """An executor that has not been compiled. Without a recipe it is an inference program."""

    def __init__(
        self, weights: Weights, options: Any, optimizer: Any, recipe: Optional[Recipe], code: Optional[Code]
    ) -> None:
        poptorch = import_poptorch()
        self.generation, self.recipe = weights.generation, recipe
        self.weight_names = set(weights.tensors)
        #: The user's parameters, by the names that they have now. Pruning renames them.
        self.tensors = {name: each for name, each in weights.tensors.items() if isinstance(each, nn.Parameter)}
        self.tracers: List[Callable] = []
        root = _Root()
        vars(root)["tracers"] = self.tracers
        with torch.inference_mode(False):
            trained, used = set(() if recipe is None else recipe.trained), set() if code is None else code.weight_names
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
            self.executor = LoneExecutor(self.executor) if options.Distributed.numProcesses == 1 else self.executor


def _keep_large_weights_apart(root: nn.Module, options: Any) -> Optional[TemporaryDirectory]:
    """Returns the folder of their file, which lasts as long as it is referred to."""
    size = sum(each.numel() * each.element_size() for each in (*root.parameters(), *root.buffers()))
    if size <= tuning.MOST_WEIGHT_BYTES or "saveInitializersToFile" in options._Popart.options:
        return None
    folder = TemporaryDirectory(prefix="ipu-weights-")
    options._Popart.set("saveInitializersToFile", os.path.join(folder.name, "weights.onnx"))
    return folder


class Program:
    def __init__(self, shell: UncompiledExecutor, code: Code, schedule: Schedule, loss_factor: float) -> None:
        self.executor, self.twin = shell.executor, shell.twin
        self.tensors: Dict[str, Tensor] = dict(shell.tensors)
        self.recipe, self._generation, self._folder = shell.recipe, shell.generation, shell.folder
        self.code, self.geometry, self.weight_names = code, Geometry.of(shell.executor.options), code.weight_names
        trained = code.trained.intersection(() if shell.recipe is None else shell.recipe.trained)
        self.changed_weights = trained.union(*(variant.writes for variant in code.variants))
        self.trains = self.twin is not None or code.is_whole_step
        self.has_trained, self.is_checked = False, False
        self._former_kind: Optional[type] = None
        shell.tracers.append(lambda weights, inputs: code.trace(schedule, weights, inputs, loss_factor))

    def compile(self, inputs: List[Tensor]) -> None:
        is_native = self.twin is not None
        gradients = torch.enable_grad() if is_native else torch.no_grad()
        with _COMPILING, sparing_other_threads(), with_torch_functions(), torch.inference_mode(False), gradients:
            self.executor.compile(*inputs)

    def is_outdated(self, weights: Weights) -> bool:
        """No step will ever match it again."""
        return self._generation != weights.generation or self.code.changed_constant() is not None

    def follows(self, optimizer: Any, recipe: Optional[Recipe]) -> bool:
        if self.twin is None:
            return True
        is_its_own = self.twin.host is optimizer or (self.twin.host is None and self._former_kind is type(optimizer))
        return is_its_own and (self.recipe is recipe or self.recipe == recipe)

    @property
    def can_serve_later_runs(self) -> bool:
        """A whole step's buffers, and the state of PopART's own loss scaling, belong to one run."""
        return not (self.code.is_whole_step or (self.recipe is not None and self.recipe.adapts_loss_scaling))

    def release_optimizer(self) -> None:
        """Frees the program for another optimizer of the same class and recipe."""
        if self.twin is not None and self.twin.host is not None:
            self._former_kind, self.twin.host = type(self.twin.host), None

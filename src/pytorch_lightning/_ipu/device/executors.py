"""Makes the executor for each program, with the stage's options adjusted to that program."""

import os
from typing import Any, NamedTuple, Optional, Tuple

from ...utilities.rank_zero import WarningCache
from ..base import errors, placement, tuning
from ..base.imports import import_poptorch
from ..base.options import Geometry, confine_to_this_process
from ..lowering.fingerprint import fingerprint
from ..update import native
from ..update.twin import Recipe
from . import shared_executor
from .code import Code
from .layout import Execution, Layout
from .lockstep import Lockstep
from .program import UncompiledExecutor
from .settings import StageSettings
from .weights import Weights


class _Adjustments(NamedTuple):
    """What one program changes in the stage's options."""

    device_iterations: int
    execution: Execution = Execution()
    keeps_buffers_apart: bool = False  #: whether each replica has its own statistics, as with PopART's batch norm
    is_whole_step: bool = False
    cache_folder: Optional[str] = None


class ExecutorFactory:
    """Makes the uncompiled executors of one ``ProgramCache``.

    With an optimizer and its recipe they are training executors, and with ``None`` for both, inference executors.
    """

    def __init__(self, settings: StageSettings, weights: Weights, lockstep: Optional[Lockstep]) -> None:
        self._settings, self._weights, self._lockstep = settings, weights, lockstep
        self._warnings = WarningCache()
        # The options, the adjustments and the optimizer for which `prepare` has made an executor, and that executor.
        self._prepared: Optional[Tuple[Tuple[Any, _Adjustments, Any], UncompiledExecutor]] = None

    def prepare(self, optimizer: Any, recipe: Optional[Recipe]) -> UncompiledExecutor:
        """Returns an executor before any code is known. The first program gets the same one, if that suits it."""
        options = self._settings.options
        adjustments = _Adjustments(options.device_iterations)
        uncompiled = self._make(adjustments, None, optimizer, recipe)
        self._prepared = (options, adjustments, optimizer), uncompiled
        return uncompiled

    def executor_for(
        self, code: Code, layout: Layout, geometry: Geometry, optimizer: Any, recipe: Optional[Recipe]
    ) -> UncompiledExecutor:
        """Returns an executor for this code. For an inference pipeline, it may take more batches than ``geometry``."""
        schedule, settings = layout.schedule, self._settings
        stages = placement.count_stages(schedule.ipus)
        may_fill = stages > 1 and recipe is None and settings.has_own_iterations
        fills_pipeline = may_fill and placement.is_pipelined(layout.execution.apply(settings.options.clone()))
        adjustments = _Adjustments(
            max(geometry.device_iterations, stages if fills_pipeline else 1),
            layout.execution,
            keeps_buffers_apart=bool(schedule.stores),
            is_whole_step=code.is_whole_step,
            cache_folder=self._cache_folder(code, geometry, recipe),
        )
        return self._make(adjustments, code, optimizer, recipe)

    def _cache_folder(self, code: Code, geometry: Geometry, recipe: Optional[Recipe]) -> Optional[str]:
        """Returns the folder for this program's executable, or ``None`` if none is kept.

        PopART would take a program with other constants for the same, so each gets a folder of its own.
        """
        folder, popart = self._settings.cache_folder, self._settings.options._Popart.options
        if folder is None and popart.get("enableEngineCaching"):
            folder = popart.get("cachePath", "session_cache")
        if folder is None:
            return None
        update = None if recipe is None else (recipe.attributes, native.loss_factor(recipe, self._settings.options))
        return os.path.join(folder, fingerprint(code.lowered, geometry, update))

    def _make(
        self, adjustments: _Adjustments, code: Optional[Code], optimizer: Any, recipe: Optional[Recipe]
    ) -> UncompiledExecutor:
        """Returns the prepared executor if nothing has changed since it was made, or else a new one."""
        prepared, self._prepared = self._prepared, None
        if prepared is not None:
            made_for, uncompiled = prepared
            has_all_weights = code is None or code.weight_names <= uncompiled.weight_names
            is_current = (uncompiled.generation, uncompiled.recipe) == (self._weights.generation, recipe)
            if made_for == (self._settings.options, adjustments, optimizer) and has_all_weights and is_current:
                return uncompiled
        uncompiled = UncompiledExecutor(self._weights, self._options(adjustments, recipe), optimizer, recipe, code)
        if self._lockstep is not None and recipe is not None:
            shared_executor.share(uncompiled, self._lockstep)
        return uncompiled

    def _options(self, adjustments: _Adjustments, recipe: Optional[Recipe]) -> Any:
        """Returns a copy of the stage's options, with the adjustments and with what every program needs."""
        poptorch, settings = import_poptorch(), self._settings
        options = settings.options.clone()
        if not (options.defaultOutputMode() or options.output_mode == poptorch.OutputMode.All):
            self._warnings.warn(
                "The `outputMode` in the options has no effect under Lightning: logging and metrics need the results"
                " of every micro-batch. Return less from the step to transfer less."
            )
        options.outputMode(poptorch.OutputMode.All)
        options.appendToLocationExcludes(errors.OWN_FOLDER)
        options.deviceIterations(adjustments.device_iterations)
        tuning.tune(options, recipe is not None, adjustments.is_whole_step)
        if adjustments.cache_folder is not None:
            options.enableExecutableCaching(adjustments.cache_folder)
        if settings.compiles_only and options.connection_type != poptorch.ConnectionType.Never:
            options.useOfflineIpuTarget()
        adjustments.execution.apply(options)
        if adjustments.keeps_buffers_apart:
            options.broadcastBuffers(False)
        if recipe is None:
            confine_to_this_process(options)
        elif native.loss_factor(recipe, options) != 1:
            options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
        if recipe is not None and recipe.adapts_loss_scaling:
            options.Training.setAutomaticLossScaling(True)
        return options

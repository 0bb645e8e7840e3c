"""``poptorch.Options``, and the classes that its setters take."""

import os
from copy import deepcopy
from typing import Any, Dict, List, Optional, Union

import torch

from .enums import CommGroupType, ConnectionType, OutputMode, SyncPattern
from .errors import ConfigFileError
from .execution import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
    _IExecutionStrategy,
)
from .log import logger
from .option_groups import (
    TensorLocationSettings,
    _DistributedOptions,
    _JitOptions,
    _PopartOptions,
    _PrecisionOptions,
    _TensorLocationOptions,
    _TrainingOptions,
)
from .option_set import OptionSet, assert_type, describe
from .options_file import apply_file, apply_json

__all__ = [
    "ConfigFileError",
    "Options",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "SerialPhasedExecution",
    "ShardedExecution",
    "Stage",
    "TensorLocationSettings",
]

_UNLIMITED = 2**64 - 1
_GROUPS = ("Distributed", "Jit", "Precision", "TensorLocations", "Training", "_Popart")


class _ProgressBar:
    """Shows nothing, since the emulator has no long compilation. As with PopTorch's, no two are equal."""

    def __call__(self, progress: int, total: int) -> None:
        pass


class Options(OptionSet):
    """How a model is compiled and run. Passing it to a model or to a ``DataLoader`` freezes it."""

    def __init__(self) -> None:
        self._popart = _PopartOptions()
        self._jit = _JitOptions()
        self._precision = _PrecisionOptions(self._popart)
        self._training = _TrainingOptions(self._popart)
        self._distributed = _DistributedOptions()
        self._tensor_locations = _TensorLocationOptions()
        self._execution_strategy: _IExecutionStrategy = PipelinedExecution()
        self._source_location_excludes = ["install/poptorch", "site-packages/torch", "site-packages/poptorch"]
        self._relax_optimizer_checks = False
        self._show_compilation_progress_bar = True
        self._module_namescope_enabled = True
        super().__init__(
            device_iterations=1,
            replication_factor=1,
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
            broadcast_buffers=True,
            output_mode=int(OutputMode.Default),
            output_return_period=1,
            anchored_tensors={},
            connection_type=int(ConnectionType.Always),
            sync_pattern=int(SyncPattern.Full),
            auto_round_num_ipus=False,
            available_memory_proportion={},
            log_dir=".",
            max_repeat_logs=4,
        )
        if os.getenv("POPTORCH_CACHE_DIR"):
            self.enableExecutableCaching(os.environ["POPTORCH_CACHE_DIR"])
        if "POPTORCH_DEFAULT_OPTIONS" in os.environ:
            self.from_json(os.environ["POPTORCH_DEFAULT_OPTIONS"])

    @property
    def Distributed(self) -> _DistributedOptions:
        return self._distributed

    @property
    def Jit(self) -> _JitOptions:
        return self._jit

    @property
    def Precision(self) -> _PrecisionOptions:
        return self._precision

    @property
    def TensorLocations(self) -> _TensorLocationOptions:
        return self._tensor_locations

    @property
    def Training(self) -> _TrainingOptions:
        return self._training

    @property
    def _Popart(self) -> _PopartOptions:
        return self._popart

    # Options that change results or shapes

    def deviceIterations(self, device_iterations: int) -> "Options":
        return self._with(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor: int) -> "Options":
        return self._with(replication_factor=replication_factor)

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> "Options":
        if input_group_type == CommGroupType.All:
            raise ValueError("input_group_type cannot be All. Use Consecutive with a group of every replica.")
        if input_group_type == CommGroupType.NoGrouping:
            return self._with(input_group_size=1, input_cgt=CommGroupType.Consecutive)
        if self.replication_factor % input_group_size or input_group_size > self.replication_factor:
            raise ValueError(
                f"input_group_size must be a factor of replication_factor, but they are {input_group_size} and"
                f" {self.replication_factor}. Call replicationFactor() first."
            )
        return self._with(input_group_size=input_group_size, input_cgt=input_group_type)

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> "Options":
        return self._with(broadcast_buffers=broadcast_buffers)

    def outputMode(self, output_mode: OutputMode, output_return_period: Optional[int] = None) -> "Options":
        assert_type("output_mode", output_mode, OutputMode)
        assert output_mode != OutputMode.EveryN or (output_return_period or 0) > 0, (
            f"OutputMode.EveryN needs a positive output_return_period, not {output_return_period!r}."
        )
        return self._with(output_mode=int(output_mode), output_return_period=output_return_period or 1)

    def defaultOutputMode(self) -> bool:
        return self.output_mode == OutputMode.Default

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: Optional[OutputMode] = None,
        output_return_period: Optional[int] = 1,
    ) -> None:
        """Records ``[long name, whether the mode is the model's, mode, period]``, even in frozen options."""
        period = output_return_period if output_mode == OutputMode.EveryN else 1
        self.anchored_tensors[short_name] = [long_name, output_mode is None, output_mode, period]

    def randomSeed(self, random_seed: int) -> "Options":
        """Seeds the device, and torch on the host too."""
        assert_type("random_seed", random_seed, int)
        torch.manual_seed(random_seed)
        return self._with(random_seed=random_seed)

    def updatableNamedBuffers(self, buffers: List[str]) -> "Options":
        return self._with_popart("updatableNamedBuffers", buffers)

    def enableSyntheticData(self, enabled: bool) -> "Options":
        return self._with_popart("syntheticDataMode", 2 if enabled else 0)

    def enableStableNorm(self, enabled: bool) -> "Options":
        return self._with_popart("enableStableNorm", enabled)

    # Placement and devices

    def setExecutionStrategy(self, strategy: _IExecutionStrategy) -> "Options":
        assert isinstance(strategy, _IExecutionStrategy), (
            f"{strategy!r} is not an execution strategy. Pass an instance, such as poptorch.ShardedExecution()."
        )
        self._execution_strategy = strategy
        return self

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> "Options":
        return self._with(auto_round_num_ipus=auto_round_num_ipus)

    def setAvailableMemoryProportion(self, available_memory_proportion: Dict[str, float]) -> "Options":
        for key in available_memory_proportion:
            assert key.startswith("IPU"), f'Invalid key: {key}. Name each IPU by its index, as in {{"IPU0": 0.5}}.'
        by_index = {int(key[len("IPU") :]): share for key, share in available_memory_proportion.items()}
        return self._with(available_memory_proportion=by_index)

    def connectionType(self, connection_type: ConnectionType) -> "Options":
        assert_type("connection_type", connection_type, ConnectionType)
        return self._with(connection_type=int(connection_type))

    def syncPattern(self, sync_pattern: SyncPattern) -> "Options":
        assert_type("sync_pattern", sync_pattern, SyncPattern)
        return self._with(sync_pattern=int(sync_pattern))

    def useIpuModel(self, use_model: bool) -> "Options":
        return self._with(use_model=use_model)

    def useIpuId(self, ipu_id: int) -> "Options":
        assert_type("ipu_id", ipu_id, int)
        return self._with(ipu_id=ipu_id)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> "Options":
        return self.connectionType(ConnectionType.Never)._with(ipu_version=ipu_version)

    # Diagnostics

    def modelName(self, name: str) -> "Options":
        return self._with(model_name=name)

    def logDir(self, log_dir: str) -> "Options":
        return self._with(log_dir=log_dir)

    def maxRepeatLogs(self, max_lines: Optional[int]) -> "Options":
        return self._with(max_repeat_logs=_UNLIMITED if max_lines is None else max_lines)

    def logCycleCount(self, log_cycle_count: bool) -> "Options":
        return self._with_popart("instrumentWithHardwareCycleCounter", log_cycle_count)

    def enableExecutableCaching(self, path: Optional[str]) -> "Options":
        if path is not None:
            self._popart.set("cachePath", path)
        return self._with_popart("enableEngineCaching", path is not None)

    def enableProfiling(self, profile_dir: Optional[str] = None) -> "Options":
        report = {
            "debug.allowOutOfMemory": "true",
            "autoReport.directory": profile_dir or ".",
            "autoReport.all": "true",
        }
        overridden = [key for key in report if key in os.getenv("POPLAR_ENGINE_OPTIONS", "")]
        if overridden:
            logger.warning("POPLAR_ENGINE_OPTIONS sets %s, which wins over enableProfiling().", ", ".join(overridden))
        return self._with_popart("engineOptions", {**self._popart.options.get("engineOptions", {}), **report})

    def showCompilationProgressBar(self, show: bool = True) -> "Options":
        self._show_compilation_progress_bar = show
        return self

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> "Options":
        self._relax_optimizer_checks = relax
        return self

    def disableModuleNamescope(self) -> "Options":
        self._module_namescope_enabled = False
        return self

    def sourceLocationExcludes(self, excludes: List[str]) -> "Options":
        self._source_location_excludes = excludes
        return self

    def appendToLocationExcludes(self, *excludes: str) -> "Options":
        return self.sourceLocationExcludes([*self._source_location_excludes, *excludes])

    # Reading and writing all the options

    def loadFromFile(self, filepath: Union[str, "os.PathLike[str]"]) -> "Options":
        """Applies one setter call per line, such as ``deviceIterations(4)``. The lines are parsed, never executed."""
        apply_file(self, filepath)
        return self

    def from_json(self, string: str) -> "Options":
        """Applies a map from setter to value, such as ``{"Training.gradientAccumulation": 4}``."""
        apply_json(self, string)
        return self

    def clone(self) -> "Options":
        """Returns an independent, unfrozen copy."""
        return deepcopy(self)

    def toDict(self) -> Dict[str, Any]:
        assert not self.defaultOutputMode(), "The output mode is still Default. Call outputMode() before toDict()."
        merged = {**self._execution_strategy.backendOptions(), **self._popart.options}
        for group in (self, self._training, self._distributed, self._tensor_locations):
            group.update(merged)
        if self._show_compilation_progress_bar:
            merged["compilation_progress_bar_fn"] = _ProgressBar()
        return merged

    def __repr__(self) -> str:
        return describe(self, {**self._values, **{name: getattr(self, name) for name in _GROUPS}})

    def _with(self, **values: Any) -> "Options":
        self.createOrSet(**values)
        return self

    def _with_popart(self, key: str, value: Any) -> "Options":
        self._popart.set(key, value)
        return self

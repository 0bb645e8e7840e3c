"""The groups that hang from ``Options``: ``Training``, ``Precision``, ``Distributed`` and the others."""

import os
from typing import Any, Dict, Optional

import torch

from .enums import HalfFloatCastingBehavior, MeanReductionStrategy, ReductionType
from .log import logger
from .option_set import Freezable, OptionSet, assert_type, describe


def _warn_deprecated(setter: str) -> None:
    logger.warning("[Deprecated] options.%s() has no effect any more. Remove the call.", setter)


class _PopartOptions(Freezable):
    """Settings that go straight to PopART. Nothing checks them until the model compiles."""

    def __init__(self) -> None:
        self._is_frozen = False
        self.options: Dict[str, Any] = {"instrumentWithHardwareCycleCounter": False, "rearrangeAnchorsOnHost": False}

    def set(self, key: str, value: Any) -> "_PopartOptions":
        self.checkIsFrozen()
        self.options[key] = value
        return self

    def setEngineOptions(self, engine_options: Dict[str, str]) -> "_PopartOptions":
        return self.set("engineOptions", engine_options)

    def setPatterns(self, patterns: Dict[str, bool], level: int = 2) -> "_PopartOptions":
        assert_type("patterns", patterns, dict)
        assert_type("level", level, int)
        return self.set("patterns_level", level).set("patterns", patterns)

    def __repr__(self) -> str:
        return describe(self, self.options)


class _JitOptions(OptionSet):
    def traceModel(self, trace_model: bool) -> "_JitOptions":
        _warn_deprecated("Jit.traceModel")
        if trace_model:
            raise ValueError("options.Jit.traceModel(True) is no longer supported. Remove the call.")
        return self


class _PrecisionOptions(OptionSet):
    def __init__(self, popart_options: _PopartOptions) -> None:
        self._popart_options = popart_options
        super().__init__()

    def enableFloatingPointExceptions(self, enabled: bool) -> "_PrecisionOptions":
        assert_type("enabled", enabled, bool)
        self._popart_options.set("enableFloatingPointChecks", enabled)
        return self

    def enableStochasticRounding(self, enabled: bool) -> "_PrecisionOptions":
        self._popart_options.set("enableStochasticRounding", enabled)
        return self

    def setPartialsType(self, dtype: torch.dtype) -> "_PrecisionOptions":
        if dtype not in (torch.float32, torch.float16):
            raise ValueError(f"setPartialsType takes torch.float or torch.half, not {dtype!r}.")
        name = "half" if dtype == torch.float16 else "float"
        self._popart_options.set("partialsTypeMatMuls", name).set("convolutionOptions", {"partialsType": name})
        return self

    def halfFloatCasting(self, half_float_casting: HalfFloatCastingBehavior) -> "_PrecisionOptions":
        _warn_deprecated("Precision.halfFloatCasting")
        return self

    def runningStatisticsAlwaysFloat(self, value: bool) -> "_PrecisionOptions":
        if not isinstance(value, bool):
            raise ValueError(f"runningStatisticsAlwaysFloat takes a bool, not {value!r}.")
        _warn_deprecated("Precision.runningStatisticsAlwaysFloat")
        return self


class _TrainingOptions(OptionSet):
    def __init__(self, popart_options: _PopartOptions) -> None:
        self._popart_options = popart_options
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
        )

    def gradientAccumulation(self, gradient_accumulation: int) -> "_TrainingOptions":
        self.set(gradient_accumulation=gradient_accumulation)
        return self

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> "_TrainingOptions":
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError(
                "accumulationAndReplicationReductionType must be set to poptorch.ReductionType.Mean or"
                f" poptorch.ReductionType.Sum, not {reduction_type!r}."
            )
        self.set(accumulation_and_replication_reduction_type=reduction_type)
        return self

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> "_TrainingOptions":
        self.set(meanAccumulationAndReplicationReductionStrategy=mean_reduction_strategy)
        return self

    def setAutomaticLossScaling(self, enabled: bool) -> "_TrainingOptions":
        self._popart_options.set("automaticLossScalingSettings.enabled", enabled)
        return self

    def setConvolutionDithering(self, enabled: bool) -> "_TrainingOptions":
        # As in PopTorch, this and setPartialsType erase each other's convolution settings.
        self._popart_options.set("convolutionOptions", {"enableConvDithering": enabled})
        return self


class _DistributedOptions(OptionSet):
    def __init__(self) -> None:
        super().__init__(num_distributed_processes=1, distributed_process_id=0, ipuof_configs={})
        self.setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    @property
    def processId(self) -> int:
        return self.distributed_process_id

    @property
    def numProcesses(self) -> int:
        return self.num_distributed_processes

    def configureProcessId(self, process_id: int, num_processes: int) -> "_DistributedOptions":
        self.set(distributed_process_id=process_id, num_distributed_processes=num_processes)
        return self

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> "_DistributedOptions":
        return self.configureProcessId(int(os.getenv(var_process_id, "0")), int(os.getenv(var_num_processes, "1")))

    def disable(self) -> "_DistributedOptions":
        self.set(distributed_process_id=0, num_distributed_processes=1)
        return self


class TensorLocationSettings(OptionSet):
    """Where one kind of tensor is stored. It changes no result."""

    def minElementsForOffChip(self, min_elements: int) -> "TensorLocationSettings":
        return self._store("minElementsForOffChip", min_elements, int)

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> "TensorLocationSettings":
        return self._store("minElementsForReplicatedTensorSharding", min_elements, int)

    def useOnChipStorage(self, use: Optional[bool] = True) -> "TensorLocationSettings":
        if use is not None:
            return self._store("onChip", use, bool)
        self.deleteIfExists("onChip")
        return self

    def useReplicatedTensorSharding(self, use: bool = True) -> "TensorLocationSettings":
        return self._store("useReplicatedTensorSharding", use, bool)

    def useIOTilesToLoad(self, use: bool = True) -> "TensorLocationSettings":
        return self._store("useIOTilesToLoad", use, bool)

    def useIOTilesToStore(self, use: bool = True) -> "TensorLocationSettings":
        return self._store("useIOTilesToStore", use, bool)

    def _store(self, name: str, value: int, expected: type) -> "TensorLocationSettings":
        assert_type(name, value, expected)
        self.createOrSet(**{name: int(value)})
        return self


class _TensorLocationOptions(OptionSet):
    def numIOTiles(self, num_tiles: int) -> "_TensorLocationOptions":
        assert_type("num_tiles", num_tiles, int)
        assert num_tiles in range(32, 193, 2), f"numIOTiles must be an even number between 32 and 192, not {num_tiles}."
        self.createOrSet(numIOTiles=num_tiles)
        return self

    def setActivationLocation(self, location: TensorLocationSettings) -> "_TensorLocationOptions":
        return self._locate("activation", location)

    def setWeightLocation(self, location: TensorLocationSettings) -> "_TensorLocationOptions":
        return self._locate("weight", location)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> "_TensorLocationOptions":
        return self._locate("optimizer", location)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> "_TensorLocationOptions":
        return self._locate("accumulator", location)

    def _locate(self, kind: str, location: TensorLocationSettings) -> "_TensorLocationOptions":
        assert_type("location", location, TensorLocationSettings)
        self.createOrSet(**{f"location_{kind}": location.toDict()})
        return self

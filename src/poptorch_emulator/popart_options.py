"""The settings that PopART knows, and the check of ``Options._Popart`` against them."""

from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, Optional

from .errors import Error

if TYPE_CHECKING:
    from .options import Options

# PopTorch looks a key up in the table for its value's type, so a known key with another type is unknown too.
_KEYS = {
    "bool": """
        aliasZeroCopy auto_round_num_ipus automaticLossScalingSettings.enabled
        batchSerializationSettings.concatOnExecutionPhaseChange batchSerializationSettings.concatOnPipelineStageChange
        batchSerializationSettings.concatOnVirtualGraphChange broadcast_buffers compileEngine constantWeights
        decomposeGradSum delayVarUpdates disableGradAccumulationTensorStreams disableOptimizerStateTensorStreams
        dotOpNames enableDistributedReplicatedGraphs enableEngineCaching enableExplicitIR enableExplicitMainLoops
        enableFloatingPointChecks enableFullyConnectedPass enableGradientAccumulation enableInplaceAmbiguityChecking
        enableLoadAndOffloadRNGState enableMergeExchange enableNonStableSoftmax enableOutlining
        enableOutliningCopyCostPruning enablePipelining enablePrefetchDatastreams enableReplicatedGraphs
        enableSerializedMatmuls enableStableNorm enableStochasticRounding enableSupportedDataTypeCasting
        ensureFp32LossScaleTensor explicitRecomputation exportPoplarComputationGraph exportPoplarVertexGraph
        groupHostSync groupNormStridedChannelGrouping instrumentWithHardwareCycleCounter opxAliasChecking
        opxModifyChecking rearrangeAnchorsOnHost rearrangeStreamsOnHost
        replicatedCollectivesSettings.mergeAllReduceCollectives
        replicatedCollectivesSettings.prepareScheduleForMergingCollectives scheduleNonWeightUpdateGradientConsumersEarly
        separateCallOpPdfs separate_backward_phase serial_phases_execution strictOpVersions useHostCopyOps use_model
    """,
    "int": """
        accumulateOuterFragmentSettings.schedule accumulationAndReplicationReductionType accumulationFactor
        accumulation_and_replication_reduction_type autoRecomputation autodiffSettings.stitchStrategy
        automaticLossScalingSettings.gradientTensorTrackingMethod automaticLossScalingSettings.updatePeriod
        batchSerializationSettings.batchSchedule batchSerializationSettings.factor batchSerializationSettings.method
        batchSerializationSettings.transformContext compilationProgressTotal connection_type defaultBufferingDepth
        defaultPrefetchBufferingDepth device_iterations distributed_process_id executionPhaseSettings.phases
        executionPhaseSettings.stages execution_mode finalDotOp firstDotOp globalReplicaOffset globalReplicationFactor
        gradient_accumulation input_cgt input_group_size ipu_id ipu_version looseThresholdAtPeak max_repeat_logs
        meanAccumulationAndReplicationReductionStrategy mergeVarUpdate mergeVarUpdateMemThreshold numIOTiles
        num_distributed_processes output_mode output_return_period patterns_level random_seed replication_factor
        subgraphCopyingStrategy swapLimitScheduler sync_pattern syntheticDataMode tensors_liveness
        transitiveClosureOptimizationThreshold virtualGraphMode
    """,
    "float": """
        automaticLossScalingSettings.binEdgeLocation automaticLossScalingSettings.thresholdUpperCountProportion
        outlineSequenceBreakCost outlineThreshold timeLimitScheduler
    """,
    "str": """
        cachePath customCodeletCompileFlags kahnTieBreaker logDir log_dir model_name partialsTypeMatMuls
        saveInitializersToFile serializedPoprithmsShiftGraphsDir
    """,
    "container": """
        accumulateOuterFragmentSettings.excludedVirtualGraphs convolutionOptions customCodelets dotChecks engineOptions
        gclOptions hardwareInstrumentations lstmOptions matmulOptions patterns reportOptions updatableNamedBuffers
    """,
}
_KIND_OF_KEY = {key: kind for kind, keys in _KEYS.items() for key in keys.split()}


def scales_loss_automatically(options: "Options") -> bool:
    return bool(options._Popart.options.get("automaticLossScalingSettings.enabled"))


def check_popart_options(options: "Options") -> None:
    """Raises what PopTorch raises when it compiles with a ``_Popart`` setting that it does not know."""
    for key, value in options._Popart.options.items():
        kind, expected = _kind_of(value), _KIND_OF_KEY.get(key)
        if kind is None:
            raise Error(
                f"Unknown value type {type(value).__name__} for option {key}. Pass a bool, int, float, str, list, set"
                " or dict."
            )
        if expected is None:
            close = get_close_matches(key, _KIND_OF_KEY, n=1)
            hint = f"Did you mean {close[0]}?" if close else "Remove it from options._Popart."
            raise Error(f"Unknown {kind} option {key}. {hint}")
        if kind != expected:
            raise Error(f"Unknown {kind} option {key}: it takes a value of type {expected}, not {value!r}.")


def _kind_of(value: Any) -> Optional[str]:
    if isinstance(value, (list, tuple, set, dict)):
        return "container"
    return next((kind.__name__ for kind in (bool, int, float, str) if isinstance(value, kind)), None)

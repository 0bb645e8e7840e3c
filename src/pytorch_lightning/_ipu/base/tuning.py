"""Sets the options that save memory or time on the chip and change no result."""

from typing import Any, Dict

_MOST_IPUS = 64
_MEMORY_PROPORTION = 0.2
_JUST_IN_TIME, _OVERLAP_WITH_LEAST_MEMORY = 1, 3  # of PopART's enumerations
_ALWAYS = {"outlineThreshold": 10.0, "subgraphCopyingStrategy": _JUST_IN_TIME}
_FOR_POPARTS_UPDATE = {
    "accumulateOuterFragmentSettings.schedule": _OVERLAP_WITH_LEAST_MEMORY,
    "decomposeGradSum": True,
    "disableGradAccumulationTensorStreams": True,
    "scheduleNonWeightUpdateGradientConsumersEarly": True,
}
_FOR_WHOLE_STEPS = {"delayVarUpdates": False}
_PATTERNS = {"TiedGather": True, "TiedGatherAccumulate": True}
#: An ONNX model is one protobuf message of at most 2 GiB, which also has to hold the graph and its constants.
MOST_WEIGHT_BYTES = 3 * 2**29


def tune(options: Any, is_native: bool, is_whole_step: bool) -> None:
    """Adds our defaults to PopTorch's ``options``, in place. An option that the user has set keeps its value.

    ``is_native`` and ``is_whole_step`` tell the kind of update. Both are false for evaluation.
    """
    popart = options._Popart
    chosen: Dict[str, Any] = dict(_ALWAYS)
    if is_native:
        chosen.update(_FOR_POPARTS_UPDATE)
    elif is_whole_step:
        chosen.update(_FOR_WHOLE_STEPS)
    for key in sorted(chosen.keys() - popart.options.keys()):
        popart.set(key, chosen[key])
    if is_native and "patterns" not in popart.options:
        popart.setPatterns(dict(_PATTERNS))
    if options.replication_factor > 1:
        popart.setEngineOptions({"target.syncReplicasIndependently": "true", **popart.options.get("engineOptions", {})})
    if not options.available_memory_proportion:
        options.setAvailableMemoryProportion({f"IPU{ipu}": _MEMORY_PROPORTION for ipu in range(_MOST_IPUS)})

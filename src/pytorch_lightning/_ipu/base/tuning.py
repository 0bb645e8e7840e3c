"""The options that save memory or time on the chip and change no result. The user's own choice of any one stays."""

from typing import Any, Dict

MOST_IPUS = 64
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


def for_each_ipu(proportion: float) -> Dict[str, float]:
    return {f"IPU{ipu}": proportion for ipu in range(MOST_IPUS)}


def tune(options: Any, is_native: bool, is_whole_step: bool) -> None:
    popart = options._Popart
    chosen = {**_ALWAYS, **(_FOR_POPARTS_UPDATE if is_native else _FOR_WHOLE_STEPS if is_whole_step else {})}
    for key in sorted(chosen.keys() - popart.options.keys()):
        popart.set(key, chosen[key])
    if is_native and "patterns" not in popart.options:
        popart.setPatterns(dict(_PATTERNS))
    if options.replication_factor > 1:
        popart.setEngineOptions({"target.syncReplicasIndependently": "true", **popart.options.get("engineOptions", {})})
    if not options.available_memory_proportion:
        options.setAvailableMemoryProportion(for_each_ipu(_MEMORY_PROPORTION))

"""PopTorch's enumerations, with its values."""

from enum import Enum, IntEnum

__all__ = [
    "AutoStage",
    "CommGroupType",
    "ConnectionType",
    "DataLoaderMode",
    "HalfFloatCastingBehavior",
    "Liveness",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "MultiConvPlanType",
    "OutputMode",
    "OverlapMode",
    "ReductionType",
    "SharingStrategy",
    "SyncPattern",
    "VariableRetrievalMode",
]


class AutoStage(IntEnum):
    """How a pipeline numbers its stages when none are listed."""

    SameAsIpu = 0
    AutoIncrement = 1


class CommGroupType(IntEnum):
    """Which replicas form a group."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    NoGrouping = 3


class ConnectionType(IntEnum):
    """When an executor takes its device."""

    Always = 0
    OnDemand = 1
    Never = 2


class DataLoaderMode(IntEnum):
    """Where a loader prepares its batches."""

    Sync = 0
    Async = 1
    AsyncRebatched = 2


class HalfFloatCastingBehavior(IntEnum):
    """Deprecated: it selects nothing any more."""

    FloatDowncastToHalf = 0
    HalfUpcastToFloat = 1
    Default = 2


class Liveness(IntEnum):
    """When phased execution keeps tensors on the chip."""

    AlwaysLive = 0
    OffChipAfterFwd = 1
    OffChipAfterFwdNoOverlap = 2
    OffChipAfterEachPhase = 3


class MatMulSerializationMode(Enum):
    """The dimension along which a matrix product is split."""

    InputChannels = "input_channels"
    ReducingDim = "reducing_dim"
    OutputChannels = "output_channels"
    Disabled = "none"


class MeanReductionStrategy(IntEnum):
    """When accumulated gradients are divided by their count."""

    Running = 0
    Post = 1
    PostAndLoss = 2


class MultiConvPlanType(IntEnum):
    """Whether grouped convolutions run side by side."""

    Parallel = 0
    Serial = 1


class OutputMode(IntEnum):
    """Which micro-batches' outputs a call returns."""

    Final = 0
    EveryN = 1
    All = 2
    Sum = 3
    Default = 4


class OverlapMode(Enum):
    """The loop whose transfers overlap with computation."""

    NoOverlap = "no_overlap"
    OverlapAccumulationLoop = "overlap_accumulation_loop"
    OverlapDeviceIterationLoop = "overlap_device_iteration_loop"


class ReductionType(IntEnum):
    """How gradients are combined over accumulation and replicas."""

    Sum = 0
    Mean = 1
    NoReduction = 2


class SharingStrategy(IntEnum):
    """How the dataset reaches the loading process."""

    SharedMemory = 0
    FileSystem = 1
    Fork = 2
    ForkServer = 3


class SyncPattern(IntEnum):
    """Which IPUs wait for each other."""

    Full = 0
    SinglePipeline = 1
    ReplicaAndLadder = 2


class VariableRetrievalMode(IntEnum):
    """Which replicas' copies of a grouped weight the host reads."""

    OnePerGroup = 0
    AllReplicas = 2

"""Each stage's ``poptorch.Options``, from the user's options and the Trainer's flags."""

from typing import Any, Dict, NamedTuple, Optional, Tuple

import torch

from ...utilities.exceptions import MisconfigurationException
from .imports import import_poptorch
from .tuning import MOST_IPUS, for_each_ipu

_MOST_MICRO_BATCHES = 10**7


class Geometry(NamedTuple):
    """How many micro-batches one device call takes."""

    device_iterations: int
    accumulation: int
    replicas: int
    input_groups: int  #: replicas that get inputs of their own

    @classmethod
    def of(cls, options: Any) -> "Geometry":
        replicas = options.replication_factor
        accumulation = options.Training.gradient_accumulation
        return cls(options.device_iterations, accumulation, replicas, replicas // options.input_group_size)

    @property
    def per_update(self) -> int:
        """Returns how many micro-batches one update takes."""
        return self.accumulation * self.input_groups

    @property
    def micro_batches(self) -> int:
        """Returns how many micro-batches one call takes."""
        return self.device_iterations * self.accumulation * self.input_groups

    def __str__(self) -> str:
        return (
            f"{self.device_iterations} device iterations · {self.accumulation} accumulation steps ·"
            f" {self.input_groups} replicas = {self.micro_batches}"
        )


class GivenOptions(NamedTuple):
    """The ``poptorch.Options`` that the user has passed to the strategy, if any."""

    training: Optional[Any]
    inference: Optional[Any]


class ChipSettings(NamedTuple):
    """The strategy's plain arguments for options. ``None`` leaves one to the options, or else to us."""

    offload_optimizer_state: Optional[bool] = None
    shard_optimizer_state: Optional[bool] = None
    memory_proportion: Optional[float] = None
    half_partials: Optional[bool] = None
    stochastic_rounding: Optional[bool] = None

    def check(self) -> None:
        """Refuses a value that is not valid, by the name of its argument."""
        for name, value in self._asdict().items():
            if name != "memory_proportion" and not (value is None or isinstance(value, bool)):
                raise ValueError(f"`IPUStrategy({name}={value!r})` is not valid. Use True, False or None.")
        share = self.memory_proportion
        if share is not None and not (type(share) in (int, float) and 0 < share <= 1):
            raise ValueError(f"`IPUStrategy(memory_proportion={share!r})` is not valid. Use a share above 0, up to 1.")

    def applied_to(self, given: Any, training: bool) -> Any:
        """Returns ``given`` itself if nothing is set, or else a copy in which these settings win."""
        if self == ChipSettings():
            return given
        options = given.clone()
        if training:
            locate_optimizer_state(options, self.offload_optimizer_state, self.shard_optimizer_state)
        if self.memory_proportion is not None:
            options.setAvailableMemoryProportion(for_each_ipu(float(self.memory_proportion)))
        if self.half_partials is not None:
            options.Precision.setPartialsType(torch.half if self.half_partials else torch.float)
        if self.stochastic_rounding is not None and training:
            options.Precision.enableStochasticRounding(self.stochastic_rounding)
        return options


def optimizer_location(options: Any) -> Dict[str, int]:
    """Returns the settings that the options have for where the optimizer's state is kept."""
    locations = options.TensorLocations
    return dict(locations.location_optimizer) if locations.exists("location_optimizer") else {}


def locate_optimizer_state(
    options: Any, is_offloaded: Optional[bool] = None, is_sharded: Optional[bool] = None
) -> None:
    """Sets where the optimizer's state is kept, and leaves alone what is ``None``. A lone replica never shards."""
    location = import_poptorch().TensorLocationSettings()
    location.createOrSet(**optimizer_location(options))
    if is_offloaded is not None:
        location.useOnChipStorage(not is_offloaded)
    if is_sharded is not None and options.replication_factor > 1:
        location.useReplicatedTensorSharding(is_sharded)
    if location.toDict():
        options.TensorLocations.setOptimizerLocation(location)


class Flags(NamedTuple):
    """What the Trainer's flags, the strategy's arguments and the model's blocks mean for the options."""

    device_iterations: int
    accumulation: int
    replicas: int
    rank: int
    processes: int
    pipeline_stages: int


def _agree(flag: str, flag_value: int, setter: str, option_value: int) -> int:
    """Returns the value that a flag or the options set, where 1 counts as unset, and refuses a contradiction."""
    if 1 not in (flag_value, option_value) and flag_value != option_value:
        raise MisconfigurationException(
            f"`{flag}={flag_value}` contradicts `{setter}({option_value})` in the options. Set only one of them."
        )
    return max(flag_value, option_value)


def _new_options(flags: Flags) -> Any:
    options = import_poptorch().Options()
    options.replicationFactor(flags.replicas)
    options.deviceIterations(flags.device_iterations)
    options.autoRoundNumIPUs(True)
    return options


def _completed(given: Any, flags: Flags, iterations: int, accumulation: int) -> Any:
    """Returns ``given`` itself if it has these numbers and knows of the other processes, or else a copy that does."""
    joins_processes = flags.processes > 1 and given.Distributed.numProcesses == 1
    geometry = Geometry.of(given)
    if (iterations, accumulation) == (geometry.device_iterations, geometry.accumulation) and not joins_processes:
        return given
    options = given.clone()
    options.deviceIterations(iterations)
    options.Training.gradientAccumulation(accumulation)
    if joins_processes:
        options.Distributed.configureProcessId(flags.rank, flags.processes)
    return options


def _device_iterations(options: Any, flags: Flags) -> int:
    return _agree("device_iterations", flags.device_iterations, "deviceIterations", options.device_iterations)


def _training_options(given: GivenOptions, flags: Flags, default: Any) -> Any:
    options = default if given.training is None else given.training
    own_accumulation = options.Training.gradient_accumulation
    accumulation = _agree("accumulate_grad_batches", flags.accumulation, "gradientAccumulation", own_accumulation)
    return _completed(options, flags, _device_iterations(options, flags), accumulation)


def _inference_options(given: GivenOptions, flags: Flags, default: Any) -> Any:
    if given.inference is not None:
        accumulation = given.inference.Training.gradient_accumulation
        if accumulation != 1:
            raise MisconfigurationException(
                f"`inference_opts` has `gradientAccumulation({accumulation})`, but only training accumulates. Give"
                " inference options of its own, or leave `inference_opts` out."
            )
        return _completed(given.inference, flags, given.inference.device_iterations, 1)
    if given.training is None:
        options = default
    else:  # the same IPUs, placement and memory settings
        options = given.training.clone()
        options.anchored_tensors.clear()
        options.Training.setAutomaticLossScaling(False)  # PopART refuses it without gradients
    return _completed(options, flags, max(_device_iterations(options, flags), flags.pipeline_stages), 1)


def for_whole_step(training: Any) -> Any:
    """Returns the options of a whole step's program, from those for training.

    That is an inference program, which does not accumulate. So each micro-batch of a replica gets an iteration.
    """
    options, geometry = training.clone(), Geometry.of(training)
    options.anchored_tensors.clear()
    options.Training.setAutomaticLossScaling(False)
    options.Training.gradientAccumulation(1)
    options.deviceIterations(geometry.device_iterations * geometry.accumulation)
    options.broadcastBuffers(False)
    return options


def _check_size(geometry: Geometry) -> None:
    if geometry.micro_batches > _MOST_MICRO_BATCHES:
        raise MisconfigurationException(
            f"One device call would take {geometry} micro-batches, and the limit is {_MOST_MICRO_BATCHES}. Lower"
            " `device_iterations`, `accumulate_grad_batches` or `devices`, or the same setting in the options."
        )


def check_arguments(given: GivenOptions, **counts: Any) -> None:
    """Refuses options of the wrong type, and any of the named ``counts`` that is not a positive integer."""
    for name, count in counts.items():
        if type(count) is not int or count < 1:
            raise ValueError(f"`IPUStrategy({name}={count!r})` is not valid. Use a positive integer.")
    for name, options in zip(("training_opts", "inference_opts"), given):
        if options is None:
            continue
        if not isinstance(options, import_poptorch().Options):
            raise TypeError(
                f"`IPUStrategy({name}=...)` must be a `poptorch.Options`, not {type(options).__name__}."
                " The path of an options file does too."
            )
        if min(Geometry.of(options)) < 1:
            raise ValueError(f"`{name}` asks for {Geometry.of(options)} micro-batches. Each factor must be positive.")


def check_ipus_per_replica(ipus: Any) -> None:
    if ipus != "auto" and (type(ipus) is not int or not 1 <= ipus <= MOST_IPUS):
        raise ValueError(
            f"`IPUStrategy(ipus_per_replica={ipus!r})` is not valid. Use 'auto', or an integer from 1 to {MOST_IPUS}."
        )


def confine_to_this_process(options: Any) -> None:
    """Makes the options forget the other processes.

    Evaluation exchanges nothing between IPUs, and each process may have its own number of steps and compiles.
    """
    if options.Distributed.numProcesses > 1:
        # What `Distributed.disable()` does. PopDist's options refuse the setters.
        options.Distributed.set(num_distributed_processes=1, distributed_process_id=0)


def fingerprint(options: Any) -> str:
    """Returns a text that is equal for options that compile to the same program."""
    probe = options.clone()
    probe.outputMode(import_poptorch().OutputMode.All)  # `toDict` insists on one
    settings = probe.toDict()
    settings.pop("compilation_progress_bar_fn", None)  # each copy has its own, whose text is its address
    return repr((settings, probe.anchored_tensors))


def is_offline(given: GivenOptions) -> bool:
    """Tells whether the user's options say never to attach to an IPU."""
    return any(each.connection_type == import_poptorch().ConnectionType.Never for each in given if each is not None)


class OptionsCache:
    """Builds the strategy's options, and gives out the same object for as long as the flags stay the same."""

    def __init__(self, given: GivenOptions, chip: ChipSettings) -> None:
        self._given, self._chip = given, chip
        self._defaults: Dict[Tuple[bool, int], Any] = {}
        self._built: Dict[Tuple[bool, Flags], Any] = {}

    def get(self, training: bool, flags: Flags) -> Any:
        """Returns the options for training, or else for all kinds of evaluation."""
        if (training, flags) not in self._built:
            # Kept, since the user may have changed it through the strategy's attribute before the flags were known.
            default = self._defaults.setdefault((training, flags.replicas), _new_options(flags))
            build = _training_options if training else _inference_options
            options = self._chip.applied_to(build(self._given, flags, default), training)
            _check_size(Geometry.of(options))
            self._built[training, flags] = options
        return self._built[training, flags]

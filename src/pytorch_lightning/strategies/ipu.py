import os
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Dict, List, Mapping, Optional, Union

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from .._ipu.base import cluster, options, options_file, placement
from .._ipu.base.errors import refusal
from .._ipu.base.imports import import_poptorch
from .._ipu.base.interrupts import finish
from .._ipu.base.processes import Processes
from .._ipu.device.retention import Retention
from .._ipu.device.settings import Compilation
from .._ipu.tape import recorder
from .._ipu.trainer import checkpoints, internals, replicas
from .._ipu.trainer.closure import loss_in
from .._ipu.trainer.deprecated import LightningIPUModule  # noqa: F401  # users import it from here
from .._ipu.trainer.launcher import ClosingLauncher
from .._ipu.trainer.run import Run
from .._ipu.trainer.training_loop import TrainingLoop
from ..accelerators.ipu import wants_all_ipus
from ..plugins.precision.ipu import IPUPrecision
from ..plugins.precision.precision import Precision
from ..trainer.states import RunningStage
from ..utilities.exceptions import MisconfigurationException
from ..utilities.rank_zero import rank_zero_only
from .parallel import ParallelStrategy

if TYPE_CHECKING:
    import poptorch

    from .. import Trainer


class IPUStrategy(ParallelStrategy):
    """Strategy for Graphcore IPUs. A step's Python runs on the host, and its work with the weights is compiled.

    .. warning:: This is an experimental feature.

    Args:
        device_iterations: How many updates the device makes in one step, all at one learning rate.
        autoreport: Write the reports that PopVision reads.
        autoreport_dir: Where to write them.
        training_opts: Options for training, or the path of an options file. They take the place of ``devices``.
        inference_opts: The same for validation, testing and prediction. By default, those for training without
            accumulation.
        ipus_per_replica: Over how many IPUs the model is spread, unless it has blocks of its own. ``"auto"`` is one if
            that fits, and otherwise the fewest that do.
        offload_optimizer_state: Keep the optimizer's state off the chip. By default, only where that saves IPUs.
        shard_optimizer_state: Have each replica keep only its share of the optimizer's state.
        memory_proportion: The share of a chip that a product may take for its temporaries. The default is 0.2.
        half_partials: Add up the parts of products in float16. This changes the results.
        stochastic_rounding: Round to float16 at random in training. This changes the results.
        executable_cache_dir: A folder in which compiled programs are kept between runs.
        compile_only: Make ``fit``, ``validate``, ``test`` and ``predict`` compile their steps and return. This needs no
            IPU, and fills the cache for a later run.
        max_compiles: How often one step may be compiled for one loader in one epoch.
        static_graph: Your word that the steps do the same for every batch. Their Python is then also skipped where
            that cannot be proven safe.
        whole_step: Compile torch's own backward pass and optimizer, also where PopART's would do.
        timeout: How long a process waits for another that has gone silent.
    """

    strategy_name = "ipu_strategy"
    names = (strategy_name, "ipu")

    def __init__(
        self,
        accelerator: Optional[Any] = None,
        device_iterations: int = 1,
        autoreport: bool = False,
        autoreport_dir: Optional[str] = None,
        parallel_devices: Optional[List[Any]] = None,
        cluster_environment: Optional[Any] = None,
        checkpoint_io: Optional[Any] = None,
        precision_plugin: Optional[IPUPrecision] = None,
        training_opts: Optional[Any] = None,
        inference_opts: Optional[Any] = None,
        *,
        ipus_per_replica: Union[int, str] = "auto",
        offload_optimizer_state: Optional[bool] = None,
        shard_optimizer_state: Optional[bool] = None,
        memory_proportion: Optional[float] = None,
        half_partials: Optional[bool] = None,
        stochastic_rounding: Optional[bool] = None,
        executable_cache_dir: Union[str, os.PathLike, None] = None,
        compile_only: bool = False,
        max_compiles: int = 8,
        static_graph: bool = False,
        whole_step: bool = False,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        super().__init__(accelerator, parallel_devices, cluster_environment, checkpoint_io, precision_plugin)
        self.given_options = options.GivenOptions(*map(options_file.loaded, (training_opts, inference_opts)))
        options.check_arguments(self.given_options, device_iterations=device_iterations, max_compiles=max_compiles)
        options.check_ipus_per_replica(ipus_per_replica)
        chip = options.ChipSettings(
            offload_optimizer_state, shard_optimizer_state, memory_proportion, half_partials, stochastic_rounding
        )
        chip.check()
        self.device_iterations, self.ipus_per_replica = device_iterations, ipus_per_replica
        self.autoreport, self.autoreport_dir = autoreport, autoreport_dir
        self.executable_cache_dir = executable_cache_dir
        self.compile_only = compile_only or options.is_offline(self.given_options)
        self.max_compiles, self.static_graph, self.whole_step = max_compiles, static_graph, whole_step
        self.num_nodes = 1
        #: The Trainer's ``devices``, as the user wrote it.
        self.devices_flag: Any = None
        #: The executor that each stage has used last.
        self.poptorch_models: Dict[RunningStage, poptorch.PoplarExecutor] = {}
        #: The stage, the reason and the duration of every compile.
        self.compilations: List[Compilation] = []
        #: What each of those programs computes, in the same order.
        self.program_texts: List[str] = []
        self._timeout = timeout
        self._options = options.OptionsCache(self.given_options, chip)
        self._processes = Processes()
        self._extra_state: Dict[str, Any] = {}
        self._run: Optional[Run] = None
        self._retention = Retention()
        self._last_good_step: Optional[int] = None  # set if a fit has ended with its results lost
        self._launcher = ClosingLauncher(self)

    # Configuration

    @property
    def training_opts(self) -> "poptorch.Options":
        return self.options_for(RunningStage.TRAINING)

    @property
    def inference_opts(self) -> "poptorch.Options":
        return self.options_for(RunningStage.VALIDATING)

    def options_for(self, stage: Optional[RunningStage]) -> "poptorch.Options":
        """Returns the options of a stage, with the Trainer's flags applied. All stages but training share theirs."""
        module = self.lightning_module
        trainer = internals.attached_trainer(module)
        blocks = [] if module is None else placement.declared_blocks(module)
        flags = options.Flags(
            self.device_iterations,
            1 if trainer is None else trainer.accumulate_grad_batches,
            replicas=replicas.count(self.devices_flag, self.parallel_devices, blocks, self.ipus_per_replica),
            rank=self.global_rank,
            processes=self.world_size,
            pipeline_stages=placement.count_stages(blocks),
        )
        return self._options.get(stage == RunningStage.TRAINING, flags)

    @property
    def _training_loop(self) -> Optional[TrainingLoop]:
        return None if self._run is None else self._run.training_loop

    @property
    def _geometry(self) -> options.Geometry:
        loop = self._training_loop
        return options.Geometry.of(self.training_opts) if loop is None else loop.geometry

    @property
    def batches_per_update(self) -> int:
        """How many batches of the training loader one update takes."""
        return self._geometry.per_update

    @property
    def batches_per_step(self) -> int:
        """How many batches of the training loader one device call takes."""
        return self._geometry.micro_batches

    def ends_accumulation(self, batches: int) -> bool:
        """Tells whether a device call ends once the epoch has had this many batches."""
        loop = self._training_loop
        return batches % self.batches_per_step == 0 if loop is None else loop.ends_call(batches)

    @property
    @override
    def handles_gradient_accumulation(self) -> bool:
        """Has Lightning call the optimizer for each device iteration, while only the last of a call is counted."""
        loop = self._training_loop
        return loop is not None and loop.is_within_call_at_update

    @property
    def replication_factor(self) -> int:
        """The replicas of the stage that is running, or else of training."""
        trainer = internals.attached_trainer(self.lightning_module)
        stage = trainer.state.stage if trainer is not None else None
        only_evaluates = self.given_options.training is None and self.given_options.inference is not None
        return self.options_for(stage or (None if only_evaluates else RunningStage.TRAINING)).replication_factor

    @property
    @override
    def precision_plugin(self) -> IPUPrecision:
        return internals.own_precision_plugin(self) or IPUPrecision()

    @precision_plugin.setter
    def precision_plugin(self, plugin: Optional[Precision]) -> None:
        if plugin is not None and not isinstance(plugin, IPUPrecision):
            raise TypeError(f"`IPUStrategy` needs an `IPUPrecision` plugin, not {type(plugin).__name__}.")
        internals.set_own_precision_plugin(self, plugin)

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name in cls.names:
            strategy_registry.register(name, cls, description=cls.__name__, override=True)

    def describe_programs(self) -> str:
        """Says for each program so far why it was compiled, what the device computes, and what the host does."""
        return "\n\n".join(self.program_texts)

    # The life of a run

    @override
    def setup_environment(self) -> None:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        if hasattr(self, "_step"):
            raise MisconfigurationException(
                f"`{type(self).__name__}._step` would never be called: a step takes one micro-batch, and the device is"
                " called later. Override `training_step`, `validation_step`, `test_step` or `predict_step` to"
                " change a step's arguments or its result, and `batch_to_device` to change a batch."
            )
        super().setup_environment()
        self.close_run()
        self._processes.connect()
        self._run = Run(trainer, self, self._processes, self._retention)
        self._run.prepare_trainer()

    @override
    def setup(self, trainer: "Trainer") -> None:
        super().setup(trainer)
        self._run = self._run or Run(trainer, self, self._processes, self._retention)
        if wants_all_ipus(self.devices_flag):  # only now is it known how many IPUs a replica takes
            self.parallel_devices = list(range(self.replication_factor))  # type: ignore[arg-type]
        self._run.prepare_device()

    @property
    @override
    def root_device(self) -> torch.device:
        """The CPU, since everything outside a step runs on the host."""
        return torch.device("cpu")

    @override
    def model_to_device(self) -> None:
        """Does nothing, since the device gets its own copy of the weights when a step is compiled."""

    @override
    def teardown(self) -> None:
        self.close_run(has_succeeded=True)  # after an exception, the launcher has closed it
        super().teardown()

    def close_run(self, has_succeeded: bool = False) -> None:
        """Leaves the weights in the module and frees the IPUs. Lightning does not reach ``teardown`` on every path."""
        if self._run is not None:
            finish([partial(self._run.close, has_succeeded), self._forget_run])

    def _forget_run(self) -> None:
        """Lets go of the run, and keeps what a checkpoint after a fit needs of it."""
        if self._run is not None and self._run.training_loop is not None:
            extra_state = self._run.extra_state or self._extra_state
            self._extra_state, self._last_good_step = extra_state, self._run.last_good_step
        self._run = None

    @property
    def _running(self) -> Run:
        if self._run is None:
            raise RuntimeError("`IPUStrategy` runs steps only inside `fit`, `validate`, `test` or `predict`.")
        return self._run

    # The life of a batch

    def select_dataloaders(self, dataloaders: Any, stage: RunningStage) -> Any:
        """Returns what Lightning is to iterate over, given the loaders that the user has for a stage."""
        return dataloaders if self._run is None else self._run.loaders.combine(dataloaders, stage)

    def prepare_dataloader(self, dataloader: object, prepare: Callable[[object], object]) -> object:
        """Returns a loader that is ready for use. ``prepare`` is Lightning's own way to give it a sampler."""
        return prepare(dataloader) if self._run is None else self._run.loaders.prepare(dataloader, prepare)

    @override
    def process_dataloader(self, dataloader: object) -> object:
        return dataloader if self._run is None else self._run.convert_loader(dataloader)

    @override
    def batch_to_device(self, batch: Any, device: Optional[torch.device] = None, dataloader_idx: int = 0) -> Any:
        """Makes the float16 copy of the batch that is sent, which halves the stream from the host.

        It moves nothing, since PopTorch takes its inputs from the host when the device is called.
        """
        if self._run is None:
            return self.precision_plugin.cast_batch(batch)
        return self._run.cast(self._run.transfer(batch, dataloader_idx), dataloader_idx)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._running.begin_training_batch(batch)

    def optimize_batch(self, optimize: Callable[[], Any], kwargs: Dict[str, Any]) -> Any:
        """Runs the optimization of one training batch. ``optimize`` is Lightning's own, for the step's ``kwargs``."""
        loop = self._running.training_loop
        assert loop is not None
        return loop.optimize(optimize, kwargs)

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Optional[Any] = None, **kwargs: Any
    ) -> Any:
        """Makes the update on the device. The host runs no ``zero_grad``, no ``backward`` and no optimizer.

        The closure only puts its step onto the tape. If that step fills a call, the device then runs the steps of all
        its batches, derives their gradients and updates the weights. In manual optimization, and in a module with its
        own ``optimizer_step``, more Python follows, so the call waits for the end of that.
        """
        loop = self._training_loop
        if loop is not None and loop.has_repeated_step:
            return loop.call_device()
        with nullcontext() if loop is None else loop.on_device():
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loop = self._training_loop
        if loop is None or kwargs:
            return super().training_step(*args, **kwargs)
        with self.precision_plugin.train_step_context():
            result = loop.call_step(args)
        loop.updates.note_loss(loss_in(result))
        return result

    @override
    def pre_backward(self, closure_loss: Tensor) -> None:
        if self._training_loop is not None:
            self._training_loop.updates.note_division(closure_loss)

    @override
    def validation_step(self, *args: Any) -> Any:
        return self._running.step(RunningStage.VALIDATING, args)

    @override
    def test_step(self, *args: Any) -> Any:
        return self._running.step(RunningStage.TESTING, args)

    @override
    def predict_step(self, *args: Any) -> Any:
        return self._running.step(RunningStage.PREDICTING, args)

    # Checkpoints

    @override
    def optimizer_state(self, optimizer: Optimizer) -> Dict[str, Any]:
        state = super().optimizer_state(optimizer)
        extra_state = (self._run and self._run.extra_state) or self._extra_state
        return {**state, checkpoints.EXTRA_STATE: [{**extra_state, checkpoints.COUNTS_BATCHES: True}]}

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._running.restore_optimizer(checkpoint)

    @override
    def save_checkpoint(self, checkpoint: Dict[str, Any], filepath: Any, storage_options: Optional[Any] = None) -> None:
        if self._run is None and self._last_good_step is not None:
            raise checkpoints.refusal_after_loss(checkpoint.get("global_step", 0), self._last_good_step)
        checkpoint = checkpoints.with_extra_state_of_all(checkpoint, self._processes)
        if self.is_global_zero:
            checkpoints.save_whole(self.checkpoint_io, checkpoint, filepath, storage_options)

    @override
    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Dict[str, Any]:
        checkpoint = super().load_checkpoint(*args, **kwargs)
        trainer = internals.attached_trainer(self.lightning_module)
        return checkpoint if trainer is None else checkpoints.migrated(checkpoint, trainer, self.batches_per_step)

    # Several processes

    def set_world_ranks(self) -> None:
        """Finds this process's place among the others, and prints the line about the IPUs in use."""
        given = self.given_options.training or self.given_options.inference or import_poptorch().Options()
        self._processes = Processes(cluster.environment_for(given, self.cluster_environment), self._timeout)
        if self.is_distributed:
            rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]
        replicas.announce(self.devices_flag, self.parallel_devices, self.given_options)

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    @property
    @override
    def global_rank(self) -> int:
        return self._processes.rank

    @property
    @override
    def local_rank(self) -> int:
        return self._processes.local_rank

    @property
    @override
    def node_rank(self) -> int:
        return self._processes.node_rank

    @property
    @override
    def world_size(self) -> int:
        return self._processes.count

    @property
    @override
    def distributed_sampler_kwargs(self) -> Dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def _refuse_in_step(self, what: str, across_replicas: bool = False) -> None:
        """Refuses a collective within a step, if other processes or, with ``across_replicas``, replicas take part."""
        if recorder.active() is None:
            return
        if self.world_size > 1 or (across_replicas and self.replication_factor > 1):
            raise refusal(
                f"A step on the IPU cannot call `{what}`: each replica's batch goes through the step by itself. Use one"
                " replica with a larger batch, or keep the tensors and exchange them when the epoch ends."
            )

    @override
    def barrier(self, name: Optional[str] = None) -> None:
        self._refuse_in_step("barrier")
        self._processes.barrier()

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._refuse_in_step("broadcast")
        return self._processes.broadcast(obj, src)

    @override
    def all_gather(self, tensor: Tensor, group: Optional[Any] = None, sync_grads: bool = False) -> Tensor:
        self._refuse_in_step("all_gather", across_replicas=True)
        return self._processes.all_gather(tensor, group, sync_grads)

    @override
    def reduce(self, tensor: Any, group: Optional[Any] = None, reduce_op: Optional[Any] = "mean") -> Any:
        self._refuse_in_step("reduce", across_replicas=True)
        return self._processes.reduce(tensor, group, reduce_op)

    def __getstate__(self) -> Dict[str, Any]:
        return {**super().__getstate__(), "poptorch_models": {}, "_run": None, "_retention": Retention()}

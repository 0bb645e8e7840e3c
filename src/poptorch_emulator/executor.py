"""The executor's life cycle, and when weights and optimizer state cross between host and device."""

import functools
from types import MethodType
from typing import Any, Dict, List, Optional

import torch
from torch import Tensor, nn

from . import optim, saving, wrappers
from .arguments import Binder, Call, check_same, first_micro_batch
from .device import pool
from .device.compiler import compile_model, is_streamed, named_weights
from .device.executable import Executable
from .device.hyperparameters import Hyperparameters
from .device.peers import Peers, Run
from .enums import ConnectionType, MeanReductionStrategy, OutputMode
from .errors import createPoptorchError, not_emulated
from .log import logger
from .optimizer_reader import OptimizerReader
from .options import Options
from .popart_options import check_popart_options, scales_loss_automatically
from .printing import module_repr
from .structure import reconstructTensorStructure
from .traffic import count


@functools.lru_cache(maxsize=None)
def _say_once_that_this_is_no_ipu() -> None:
    logger.warning("PopTorch emulator: this program runs on the CPU, not on an IPU.")


def _refuse_backward(*args: Any, **kwargs: Any) -> None:
    raise createPoptorchError(
        "backward() cannot be called explicitly on an executor's outputs. A `trainingModel` runs it on the device."
    )


def _refused(what: str) -> Any:
    def method(self: Any) -> None:
        raise not_emulated(what, "it would have to make up a figure about the hardware")

    return method


class _ParameterProxy:
    def __init__(self, parameter: nn.Parameter) -> None:
        self._parameter = parameter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parameter, name)

    def replicaGrouping(self, *args: Any, **kwargs: Any) -> None:
        raise not_emulated("weights that differ between replicas", "all its replicas share one copy")


class PoplarExecutor:
    """Made by ``trainingModel`` and ``inferenceModel``."""

    def __init__(
        self,
        model: nn.Module,
        options: Optional[Options],
        training: bool,
        poptorch_version: str,
        optimizer: Optional[torch.optim.Optimizer] = None,
        user_model: Optional[nn.Module] = None,
    ) -> None:
        self._model, self._user_model = model, model if user_model is None else user_model
        self._training, self._poptorch_version = training, poptorch_version
        self._options = _resolve_options(options, training)
        self._peers = Peers(self._options)
        self._binder = Binder(model.forward)
        self._executable: Optional[Executable] = None
        self._host_is_stale = self._warned_of_strides = False
        self._host_weights_version = 0
        self._anchored: Dict[str, Tensor] = {}
        self._rng_state = [self._options.random_seed] if self._options.exists("random_seed") else []
        self._rng_state_is_pending = False
        self._optimizer: Any = None
        self._hyperparameters: Optional[Hyperparameters] = None
        self._hyperparameters_are_pending = False
        if training:
            automatic = scales_loss_automatically(self._options)
            self._reader = OptimizerReader(self._options._relax_optimizer_checks, automatic)
            self.setOptimizer(optimizer or optim.SGD(self._user_model.parameters(), lr=0.01))
            wrappers.wrap(self._user_model, self)
        self._options._freeze()

    @property
    def model(self) -> nn.Module:
        return self._user_model

    @property
    def options(self) -> Options:
        return self._options

    def __getattr__(self, name: str) -> Any:
        if name == "_user_model":  # not set yet
            raise AttributeError(name)
        found = getattr(self._user_model, name)
        return _ParameterProxy(found) if isinstance(found, nn.Parameter) else found

    def __repr__(self) -> str:
        return module_repr(self._user_model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._require_online("run a model on an offline device. Use `compile` instead")
        call = self._binder.bind(args, kwargs)
        if self._executable is None:
            self._compile(call)
        executable = self._compiled()
        if not pool.holds_ipus(executable):
            self.attachToDevice()
        if not self._training:
            self._follow_training_executor()
        check_same(self._compiled_call, call)
        self._write_optimizer_state()
        self._peers.join(Run.STEP)
        outputs = executable.run([self._contiguous(tensor) for tensor in call.tensors(self._compiled_call)])
        self._host_is_stale = self._training
        if isinstance(self._optimizer, optim.Optimizer):
            self._optimizer.host_state_is_dirty = True
        for name in reversed(list(self._options.anchored_tensors)):
            self._anchored[name] = outputs.pop()
        for output in outputs:
            output.backward = _refuse_backward  # type: ignore[method-assign]
        return reconstructTensorStructure(self._output_structure, outputs, is_streamed)

    def _contiguous(self, tensor: Tensor) -> Tensor:
        if not (tensor.is_contiguous() or self._warned_of_strides):
            self._warned_of_strides = True
            logger.warning("At least one input tensor is not contiguous, and is copied at every call.")
        return tensor.contiguous()

    def _follow_training_executor(self) -> None:
        if wrappers.is_wrapped(self._user_model):
            trained: Any = self._user_model
            trained.copyWeightsToHostIfNeeded()
            if self._host_weights_version != trained._host_weights_version:
                self.copyWeightsToDevice()
                self._host_weights_version = trained._host_weights_version

    # Compiling

    def compile(self, *args: Any, **kwargs: Any) -> None:
        call = self._binder.bind(args, kwargs)
        if self.isCompiled():
            logger.warning("Call to compile() ignored: this executor has its executable already.")
        else:
            self._compile(call)

    def _compile(self, call: Call, from_file: bool = False) -> None:
        _say_once_that_this_is_no_ipu()
        check_popart_options(self._options)
        assert not getattr(self._optimizer, "host_state_is_dirty", False), (
            "This optimizer's state is still on another executor's device. Destroy or detach that executor first."
        )
        example = first_micro_batch(call, self._options)
        group_of = self._parameter_groups()
        wrappers.unwrap(self._model)
        try:
            compiled = compile_model(
                self._model, (example.args, example.kwargs), self._options, self._hyperparameters, group_of
            )
        finally:
            wrappers.rewrap(self._model)
        self._peers.join(Run.COMPILE)
        count("compiles")
        connection = self._options.connection_type
        if connection == ConnectionType.Always or (connection == ConnectionType.OnDemand and not from_file):
            pool.acquire(compiled.executable, compiled.ipus)
        self._executable, self._output_structure, self._ipus = compiled
        self._compiled_call = call.map(lambda tensor: tensor)
        self._hyperparameters_are_pending = False
        self._rng_state_is_pending = bool(self._rng_state)
        if self.isAttachedToDevice():
            self._load_device()

    def _parameter_groups(self) -> Dict[str, int]:
        names = {id(tensor): name for name, tensor in named_weights(self._model).items()}
        groups = {}
        for index, group in enumerate(self._optimizer.param_groups if self._training else ()):
            for parameter in group["params"]:
                if id(parameter) not in names:
                    raise KeyError(f"A parameter of optimizer group {index} is not part of the model.")
                groups[names[id(parameter)]] = index
        return groups

    def isCompiled(self) -> bool:
        return self._executable is not None

    def _compiled(self) -> Executable:
        if self._executable is None:
            raise createPoptorchError("Model has not been compiled or has been destroyed. Call it, or `compile` it.")
        return self._executable

    def save(self, filename: str, export_model: bool = True, save_rng_state: bool = True) -> None:
        self._compiled()
        saved = saving.SavedExecutable(self._poptorch_version, self._compiled_call, self._options)
        if export_model:
            saved.model, saved.training, saved.optimizer = self._user_model, self._training, self._optimizer
            saved.optimizer_state = self._optimizer.state_dict() if self._training else None
        if save_rng_state:
            saved.rng_state = self.rng_state
        saving.write(saved, filename)

    def compileAndExport(self, filename: str, *args: Any, export_model: bool = True, **kwargs: Any) -> None:
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: str) -> None:
        """Unpickles the file, as PopTorch does: open only files that you trust."""
        try:
            saved = saving.read(filename, self._poptorch_version)
        except AssertionError as error:
            raise createPoptorchError(str(error)) from error
        self._compile(saved.call, from_file=True)

    # The device

    def isAttachedToDevice(self) -> bool:
        return self._executable is not None and pool.holds_ipus(self._executable)

    def _attached(self) -> Executable:
        if not pool.holds_ipus(self._compiled()):
            raise createPoptorchError("Device is not attached. Call `attachToDevice()` first.")
        return self._compiled()

    def _require_online(self, action: str) -> None:
        assert self._options.connection_type != ConnectionType.Never, f"Trying to {action} (ConnectionType.Never)."

    def attachToDevice(self) -> None:
        executable = self._compiled()
        self._require_online("attach to an offline device")
        if self.isAttachedToDevice():
            raise createPoptorchError("Device is already attached.")
        executable.load()  # first, so that an attached device never lacks its memory
        pool.acquire(executable, self._ipus)
        self._load_device()

    def _load_device(self) -> None:
        self.copyWeightsToDevice()
        self._send_hyperparameters()
        if isinstance(self._optimizer, optim.Optimizer):
            has_state = self._optimizer.has_state()
            self._optimizer.ipu_state_is_dirty, self._optimizer.host_state_is_dirty = has_state, not has_state
            self._write_optimizer_state()
        self._send_rng_state()

    def detachFromDevice(self) -> None:
        executable = self._attached()
        self.copyWeightsToHostIfNeeded()
        self._read_optimizer_state()
        self._peers.join(Run.READ_RANDOM_STATE)
        pool.release(executable)
        executable.unload()

    def destroy(self) -> None:
        if self._executable is None:
            return
        self.copyWeightsToHostIfNeeded()
        self._read_optimizer_state()
        pool.release(self._executable)
        self._executable = None
        if self._training:
            if not wrappers.is_wrapped(self._user_model):
                raise createPoptorchError("The model was never wrapped again after `destroy()`. Build a new executor.")
            wrappers.unwrap(self._user_model)

    @property
    def rng_state(self) -> List[int]:
        executable = self._compiled()
        self._peers.join(Run.READ_RANDOM_STATE)
        return list(self._rng_state) if self._rng_state_is_pending else executable.rng_state

    @rng_state.setter
    def rng_state(self, state: List[int]) -> None:
        self._compiled()
        self._rng_state, self._rng_state_is_pending = list(state), True
        if self.isAttachedToDevice():  # or a wrong length shows only at the next attach
            self._send_rng_state()

    def _send_rng_state(self) -> None:
        if self._rng_state_is_pending:
            self._peers.join(Run.WRITE_RANDOM_STATE)
            self._compiled().rng_state = self._rng_state
            self._rng_state_is_pending = False

    # Weights

    def copyWeightsToHostIfNeeded(self) -> bool:
        if not self._host_is_stale:
            return False
        logger.debug("Implicit copyWeightsToHost()")
        self.copyWeightsToHost()
        return True

    def copyWeightsToHost(self) -> None:
        executable = self._attached()
        self._host_is_stale = False
        self._peers.join(Run.READ_WEIGHTS)
        executable.weights.pull(named_weights(self._model))
        self._host_weights_version += 1
        count("pulls")

    def copyWeightsToDevice(self) -> None:
        executable = self._attached()
        self._host_is_stale = False
        self._read_optimizer_state()
        self._peers.join(Run.WRITE_WEIGHTS)
        executable.push(named_weights(self._model))
        count("pushes")

    def copyNamedBuffersToDevice(self) -> None:
        executable = self._attached()
        names = self._options._Popart.options.get("updatableNamedBuffers")
        if names is None:
            raise createPoptorchError("No named buffers marked as updatable. Set `Options.updatableNamedBuffers`.")
        self._host_is_stale = False
        self._read_optimizer_state()
        self._peers.join(Run.WRITE_WEIGHTS)
        executable.weights.push(named_weights(self._model), names)

    def load_state_dict(self, state_dict: Dict[str, Tensor], strict: bool = True) -> Any:
        result = self._user_model.load_state_dict(state_dict, strict)
        if self.isAttachedToDevice():
            self.copyWeightsToDevice()
        return result

    def getTensorNames(self) -> List[str]:
        assert self._executable is not None, "Model must be compiled before its tensors have names."
        return list(self._executable.anchors.available)

    def getAnchoredTensor(self, short_name: str) -> Tensor:
        assert short_name in self._anchored, f"No tensor with name {short_name}. Anchor it, then run the model."
        return self._anchored[short_name]

    # The optimizer

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._training:
            raise createPoptorchError("An inference executor has no optimizer. Use `poptorch.trainingModel`.")
        hyperparameters = self._reader.read(optimizer)
        self._choose_mean_strategy(hyperparameters)
        if optimizer is not self._optimizer and self.isCompiled():
            self._read_optimizer_state()
            vars(self._optimizer).pop("state_dict", None)
            if isinstance(optimizer, optim.Optimizer):
                optimizer.ipu_state_is_dirty = True
        self._optimizer = optimizer
        if isinstance(optimizer, optim.Optimizer):
            vars(optimizer)["state_dict"] = MethodType(PoplarExecutor._current_optimizer_state, self)
        if hyperparameters != self._hyperparameters:
            self._hyperparameters, self._hyperparameters_are_pending = hyperparameters, True
        if self.isAttachedToDevice():
            self._send_hyperparameters()
            self._write_optimizer_state()

    def _choose_mean_strategy(self, hyperparameters: Hyperparameters) -> None:
        fixed = hyperparameters.fixed
        if fixed["accum_type"] != torch.half or fixed.get("use_combined_accum"):
            return
        if not self.isCompiled():
            self._options._unfreeze()
            self._options.Training.setMeanAccumulationAndReplicationReductionStrategy(MeanReductionStrategy.Running)
            self._options._freeze()
        elif self._options.Training.meanAccumulationAndReplicationReductionStrategy != MeanReductionStrategy.Running:
            raise ValueError(
                "accum_type=torch.float16 needs MeanReductionStrategy.Running, and this executor is already compiled"
                " with another. Build a new executor."
            )

    def _device_optimizer(self) -> Any:
        return self._compiled().optimizer

    def _send_hyperparameters(self) -> None:
        if self._hyperparameters_are_pending:
            self._peers.join(Run.WRITE_HYPERPARAMETERS)
            self._device_optimizer().set_hyperparameters(self._hyperparameters)
            self._hyperparameters_are_pending = False
            count("optimizer_pushes")

    def _current_optimizer_state(self) -> Dict[str, Any]:
        self._read_optimizer_state()
        return self._optimizer.get_state_dict()

    def _read_optimizer_state(self) -> None:
        """A plain torch optimizer's state is never read."""
        optimizer = self._optimizer
        if isinstance(optimizer, optim.Optimizer) and optimizer.host_state_is_dirty:
            self._peers.join(Run.READ_OPTIMIZER_STATE)
            optimizer.set_state_dict({**optimizer.get_state_dict(), **self._device_optimizer().read_state()})
            optimizer.ipu_state_is_dirty = False
            count("state_reads")

    def _write_optimizer_state(self) -> None:
        optimizer = self._optimizer
        if not (isinstance(optimizer, optim.Optimizer) and optimizer.ipu_state_is_dirty):
            return
        optimizer.ipu_state_is_dirty = False
        if optimizer.has_state():
            self.copyWeightsToHostIfNeeded()
            state = optimizer.get_state_dict()
            self._peers.join(Run.WRITE_OPTIMIZER_STATE)
            self._compiled().write_optimizer_state(state["ipu_state"], state["ipu_param"])
            count("state_writes")

    cycleCount = _refused("cycle counts")
    compilationTime = _refused("Poplar's compilation time")
    getPerfCounters = _refused("performance counters")
    getLatency = getComputeLatency = getHostIpuLatency = getIpuHostLatency = _refused("latencies")


def _resolve_options(given: Optional[Options], training: bool) -> Options:
    if given is not None and not isinstance(given, Options):
        raise createPoptorchError(f"Invalid type: 'options' is of type {type(given)}, not poptorch.Options.")
    given = given or Options()
    given._freeze()
    options = given.clone()
    if options.defaultOutputMode():
        options.outputMode(OutputMode.Final if training else OutputMode.All)
    if not training and options.Training.gradient_accumulation != 1:
        raise createPoptorchError(
            "You must set poptorch.Options().Training.gradientAccumulation to 1 for an inference model, but it is"
            f" {options.Training.gradient_accumulation}. Use `deviceIterations` to fill a pipeline."
        )
    return options

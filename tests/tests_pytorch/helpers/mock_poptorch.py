"""A ``poptorch`` that computes nothing and notes every call, to check the strategy's wiring on a CPU."""

import copy
import enum
from types import ModuleType, SimpleNamespace

import torch
from pytorch_lightning._ipu.tape.widening import Widening


class _PopartOptions:
    def __init__(self):
        self.options = {}

    def set(self, key, value):
        self.options[key] = value

    def setPatterns(self, patterns):
        self.set("patterns", patterns)

    def setEngineOptions(self, settings):
        self.set("engineOptions", settings)


class _Options:
    def __init__(self):
        self.replication_factor = self.device_iterations = self.input_group_size = 1
        self.auto_round_num_ipus, self.connection_type, self.anchored_tensors = False, 0, {}
        self.Distributed = SimpleNamespace(numProcesses=1, processId=0)
        self.Training = _TrainingOptions()
        self.TensorLocations, self._Popart = SimpleNamespace(exists=self.exists), _PopartOptions()
        self.available_memory_proportion, self._execution_strategy = {}, SimpleNamespace(_block_map={})
        self.broadcast_buffers, self.settings = True, {}

    def replicationFactor(self, value):
        self.replication_factor = value

    def deviceIterations(self, value):
        self.device_iterations = value

    def defaultOutputMode(self):
        return "outputMode" not in self.settings

    def exists(self, name):
        return False

    def toDict(self):
        return {"execution_mode": 0}

    def clone(self):
        return copy.deepcopy(self)

    def __getattr__(self, name):
        if name not in ("autoRoundNumIPUs", "outputMode", "appendToLocationExcludes", "setAvailableMemoryProportion"):
            raise AttributeError(name)
        return lambda value: self.settings.update({name: value})


class _TrainingOptions:
    gradient_accumulation = accumulation_and_replication_reduction_type = 1

    def gradientAccumulation(self, value):
        self.gradient_accumulation = value


class _DataLoader(torch.utils.data.DataLoader):
    def __init__(self, options, dataset, batch_size, auto_distributed_partitioning):
        super().__init__(dataset, batch_size)
        self.options = options


class _SGD(torch.optim.SGD):
    def __init__(self, *args, loss_scaling=1.0, **kwargs):
        super().__init__(*args, **kwargs)

    def state_dict(self):
        return {"ipu_state": {}}


class _Block:
    @staticmethod
    def start(user_id=None, ipu_id=None):
        pass

    def __exit__(self, *exception):
        pass


class _Callable:
    def __call__(self, *args):
        pass


def _begin_block(module):
    module.register_forward_pre_hook(type("Hook", (_Callable,), {})())
    return module


class _Executor:
    def __init__(self, calls, kind, model, options, optimizer=None):
        self._calls, self._kind, self._model, self.options, self.optimizer = calls, kind, model, options, optimizer
        self._is_attached, self.inputs, self.rng_state = False, [], [0]
        self._slots = options.device_iterations * options.replication_factor * options.Training.gradient_accumulation

    def _note(self, name):
        self._calls.append(f"{self._kind}.{name}")

    def compile(self, *inputs):
        self._note("compile")
        micro_batch = [tensor[: len(tensor) // self._slots] for tensor in inputs]
        with Widening():  # an older torch has no float16 product on the CPU
            outputs = self._model(*micro_batch)
        self._outputs = [torch.zeros(self._slots * each.numel(), dtype=each.dtype) for each in outputs]
        self._is_attached = True

    def __call__(self, *inputs):
        assert self._is_attached
        self._note("run")
        self.inputs.append(inputs)
        self.rng_state = [0]
        return self._outputs

    def isAttachedToDevice(self):
        return self._is_attached

    def __getattr__(self, name):
        attached = {"attachToDevice": True, "detachFromDevice": False, "destroy": False}
        if name not in (*attached, "setOptimizer", "copyWeightsToHost", "copyWeightsToDevice"):
            raise AttributeError(name)

        def method(*args):
            self._note(name)
            self._is_attached = attached.get(name, self._is_attached)

        return method


def mock_poptorch(ipus=16):
    """The module. Its ``calls`` lists what the executors were asked, and its ``losses`` what was marked."""
    module = ModuleType("poptorch")
    calls, losses = [], []
    vars(module).update(
        calls=calls,
        losses=losses,
        BeginBlock=_begin_block,
        Block=_Block,
        CPU=type("CPU", (_Callable,), {}),
        LegacyBeginBlockFn=type("LegacyBeginBlockFn", (_Callable,), {}),
        ReductionType=enum.IntEnum("ReductionType", {"Sum": 0, "Mean": 1}),
        for_loop=lambda *args: None,
        isRunningOnIpu=lambda: False,
        ConnectionType=enum.IntEnum("ConnectionType", {"Always": 0, "Never": 2}),
        DataLoader=_DataLoader,
        Error=type("Error", (Exception,), {}),
        Options=_Options,
        OutputMode=enum.IntEnum("OutputMode", {"All": 2}),
        flattenTensorStructure=lambda structure: [],
        identity_loss=lambda loss, reduction: losses.append(loss) or loss,
        inferenceModel=lambda *args: _Executor(calls, "inference", *args),
        ipuHardwareIsAvailable=lambda count=1: count <= ipus,
        optim=SimpleNamespace(SGD=_SGD, LAMB=type("LAMB", (), {})),
        trainingModel=lambda *args: _Executor(calls, "training", *args),
    )
    return module

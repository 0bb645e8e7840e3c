import copy
import json
import pickle

import poptorch
import poptorch.testing
import pytest
import torch
from poptorch import OutputMode, ReductionType


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in ("POPTORCH_DEFAULT_OPTIONS", "POPTORCH_CACHE_DIR", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


def frozen_options():
    options = poptorch.Options().deviceIterations(3)
    options.Training.gradientAccumulation(2)
    poptorch.DataLoader(options, range(6))
    return options


SETTERS = [
    lambda options: options.deviceIterations(2),
    lambda options: options.modelName("net"),
    lambda options: options.setExecutionStrategy(poptorch.ShardedExecution()),
    lambda options: options.showCompilationProgressBar(False),
    lambda options: options.Training.gradientAccumulation(8),
    lambda options: options.Precision.enableStochasticRounding(True),
    lambda options: options.Distributed.configureProcessId(1, 2),
    lambda options: options.TensorLocations.numIOTiles(32),
    lambda options: options._Popart.set("enableOutlining", False),
]


def test_defaults():
    options = poptorch.Options()
    assert options.defaultOutputMode()
    assert not options.exists("random_seed")
    with pytest.raises(AssertionError, match="output mode"):
        options.toDict()
    assert options.outputMode(OutputMode.All).showCompilationProgressBar(False).toDict() == {
        "execution_mode": 0,
        "replication_factor": 1,
        "input_group_size": 1,
        "input_cgt": 1,
        "broadcast_buffers": True,
        "device_iterations": 1,
        "log_dir": ".",
        "max_repeat_logs": 4,
        "auto_round_num_ipus": False,
        "anchored_tensors": {},
        "output_mode": 2,
        "output_return_period": 1,
        "connection_type": 0,
        "sync_pattern": 0,
        "available_memory_proportion": {},
        "gradient_accumulation": 1,
        "accumulation_and_replication_reduction_type": 1,
        "meanAccumulationAndReplicationReductionStrategy": 1,
        "num_distributed_processes": 1,
        "distributed_process_id": 0,
        "ipuof_configs": {},
        "instrumentWithHardwareCycleCounter": False,
        "rearrangeAnchorsOnHost": False,
    }


def test_a_setter_returns_its_own_object():
    options = poptorch.Options()
    assert options.deviceIterations(2) is options
    assert options.Training.gradientAccumulation(2) is options.Training
    assert options.anchorTensor("grad", "Gradient___weight") is None


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda options: options.deviceIterations(2.0), AssertionError),
        (lambda options: options.outputMode(2), AssertionError),
        (lambda options: options.outputMode(OutputMode.EveryN), AssertionError),
        (lambda options: options.setExecutionStrategy(poptorch.ShardedExecution), AssertionError),
        (lambda options: options.setAvailableMemoryProportion({"0": 0.3}), AssertionError),
        (lambda options: options.TensorLocations.numIOTiles(33), AssertionError),
        (lambda options: setattr(options, "device_iteration", 2), AssertionError),
        (lambda options: setattr(options, "_device_iterations", 2), AttributeError),
        (lambda options: options.random_seed, AttributeError),
        (lambda options: options.inputReplicaGrouping(2, poptorch.CommGroupType.Consecutive), ValueError),
        (lambda options: options.inputReplicaGrouping(1, poptorch.CommGroupType.All), ValueError),
        (lambda options: options.Precision.setPartialsType(torch.float64), ValueError),
        (lambda options: options.Jit.traceModel(True), ValueError),
        (lambda options: options.Training.accumulationAndReplicationReductionType(ReductionType(2)), ValueError),
    ],
)
def test_refusals(call, error):
    with pytest.raises(error):
        call(poptorch.Options())


@pytest.mark.parametrize("setter", SETTERS)
def test_frozen_options_refuse_changes_and_their_copies_do_not(setter):
    options = frozen_options()
    before = repr(options)
    setter(options.clone())
    setter(copy.deepcopy(options))
    for still_frozen in (options, pickle.loads(pickle.dumps(options))):
        with pytest.raises(AttributeError, match="frozen"):
            setter(still_frozen)
        assert repr(still_frozen) == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda options: pickle.loads(pickle.dumps(options))])
def test_the_groups_of_a_copy_write_to_the_copy(duplicate):
    options = poptorch.Options()
    twin = duplicate(options)
    twin.Precision.enableStochasticRounding(True)
    assert twin._Popart.options["enableStochasticRounding"] is True
    assert "enableStochasticRounding" not in options._Popart.options


def test_random_seed_also_seeds_torch():
    expected = torch.rand(3, generator=torch.Generator().manual_seed(7))
    assert poptorch.Options().randomSeed(7).random_seed == 7
    assert torch.equal(torch.rand(3), expected)


def test_dithering_erases_the_partials_type_of_convolutions():
    options = poptorch.Options()
    options.Precision.setPartialsType(torch.half)
    options.Training.setConvolutionDithering(True)
    assert options._Popart.options["convolutionOptions"] == {"enableConvDithering": True}
    assert options._Popart.options["partialsTypeMatMuls"] == "half"


def test_the_environment_gives_defaults(monkeypatch, tmp_path):
    defaults = {
        "outputMode": "OutputMode.Final",
        "logDir": "logs.d",
        "Training.gradientAccumulation": 5,
        "_Popart.set": ["autoRecomputation", 3],
    }
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", json.dumps(defaults))
    monkeypatch.setenv("POPTORCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "2")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "3")
    expected = {
        "output_mode": 0,
        "log_dir": "logs.d",
        "gradient_accumulation": 5,
        "autoRecomputation": 3,
        "cachePath": str(tmp_path),
        "enableEngineCaching": True,
        "distributed_process_id": 2,
        "num_distributed_processes": 3,
    }
    found = poptorch.Options().toDict()
    assert {key: found[key] for key in expected} == expected
    assert poptorch.Options().Distributed.disable().numProcesses == 1


def test_strategies_group_blocks_into_stages():
    pipeline = poptorch.PipelinedExecution("a", ["b", "c"], poptorch.Stage("d").ipu(0))
    assert pipeline.stage("c").blocks == ("b", "c")
    phased = poptorch.SerialPhasedExecution(["a", "b"], [poptorch.Stage("c"), poptorch.Stage("d")])
    assert phased.phase(1).stage(1) is phased.stage("d")
    assert phased.setTensorsLiveness(poptorch.Liveness.OffChipAfterFwd).useSeparateBackwardPhase().backendOptions() == {
        "execution_mode": 2,
        "serial_phases_execution": True,
        "separate_backward_phase": True,
        "tensors_liveness": 1,
    }


@pytest.mark.parametrize(
    "build",
    [
        lambda: poptorch.Stage(0),
        lambda: poptorch.Phase("a", poptorch.Stage("b")),
        lambda: poptorch.Phase("a", "b").ipus(0, 1),
        lambda: poptorch.PipelinedExecution("a", ["b", "a"]),
        lambda: poptorch.ShardedExecution("a").stage("b"),
        lambda: poptorch.ParallelPhasedExecution(),
    ],
)
def test_malformed_strategies_are_refused(build):
    with pytest.raises(AssertionError):
        build()


def test_allclose_compares_values_and_nesting():
    one = torch.ones(2)
    assert poptorch.testing.allclose((one, [one]), (one + 1e-7, [one]))
    assert not poptorch.testing.allclose((one, [one]), (one, [one + 1e-2]))
    assert not poptorch.testing.allclose((one,), [one])
    assert not poptorch.testing.allclose([one], [one, one])


def test_trace_points_change_nothing():
    channel, items = poptorch.profiling.Channel("loading"), [1]
    with channel.tracepoint("read"):
        assert channel.instrument(items, "append") is items

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.accelerators import IPUAccelerator
from pytorch_lightning.strategies import IPUStrategy
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    Slope,
    Validated,
    assert_refused,
    assert_same_weights,
    cpu_trainer,
    fit_both,
    ipu_trainer,
    loader,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


def options(poptorch, r=1, d=1, g=1):
    made = poptorch.Options().replicationFactor(r).deviceIterations(d)
    made.Training.gradientAccumulation(g)
    return made


def test_the_users_options_need_no_trainer_flags(poptorch):
    training, inference, seen = options(poptorch, r=4), options(poptorch, r=2), set()

    def note(module, batch, *_):
        seen.add((module.trainer.strategy.replication_factor, len(batch[0])))

    strategy = IPUStrategy(training_opts=training, inference_opts=inference)
    hooks = Hooks(on_train_batch_start=note, on_validation_batch_start=note)
    ipu_trainer(strategy=strategy, callbacks=hooks).fit(Validated(), loader(), loader())
    assert seen == {(4, 4), (2, 4)}
    assert (strategy.training_opts, strategy.inference_opts) == (training, inference)


@pytest.mark.parametrize(("in_options", "in_trainer"), [(2, 2), (2, 1), (1, 2)])
def test_accumulation_in_either_place_counts_once(poptorch, in_options, in_trainer):
    expected, actual = Validated(), Validated()
    strategy = IPUStrategy(training_opts=options(poptorch, g=in_options))
    cpu_trainer(accumulate_grad_batches=2).fit(expected, loader(), loader())
    ipu_trainer(4, strategy=strategy, accumulate_grad_batches=in_trainer).fit(actual, loader(), loader())
    assert_same_weights(actual, expected)


def test_contradictions_are_refused(poptorch):
    def refused(match, strategy_arguments, **flags):
        assert_refused(Regressor(), match, strategy=IPUStrategy(**strategy_arguments), **flags)

    refused(
        r"=4` contradicts `gradientAccumulation\(2\)",
        {"training_opts": options(poptorch, g=2)},
        accumulate_grad_batches=4,
    )
    refused(
        r"=4` contradicts `deviceIterations\(2\)", {"training_opts": options(poptorch, d=2), "device_iterations": 4}
    )
    refused("only training accumulates", {"inference_opts": options(poptorch, g=2)})
    refused("3 replicas cannot share 4", {"training_opts": options(poptorch, r=3)})
    refused("need 128 IPUs, but this machine offers", {}, devices=128)
    with pytest.raises(TypeError, match="must be a `poptorch.Options`, not dict"):
        IPUStrategy(training_opts={})
    with pytest.raises(ValueError, match="0 replicas"):
        IPUStrategy(training_opts=options(poptorch, r=0))


def test_the_sum_reduction_is_respected(poptorch):
    model, summing = Slope(), options(poptorch, r=2)
    summing.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    ipu_trainer(strategy=IPUStrategy(training_opts=summing), gradient_clip_val=3.5).fit(
        model, DataLoader(torch.tensor([1.0, 2, 3, 4]))
    )
    assert model.weight.item() == -3 - 3.5


def test_an_output_mode_gets_a_warning_and_the_logs_stay_right(poptorch):
    strategy = IPUStrategy(inference_opts=options(poptorch, d=2).outputMode(poptorch.OutputMode.Final))
    with pytest.warns(UserWarning, match="`outputMode` in the options has no effect"):
        (actual,) = ipu_trainer(strategy=strategy).validate(Validated(), loader())
    assert actual == pytest.approx(cpu_trainer().validate(Validated(), loader())[0])


@pytest.fixture(params=["BeginBlock", "with Block", "back to the first IPU"])
def placed(request, poptorch):
    """A model, and the number of its pipeline stages."""

    class WithBlocks(Validated):
        def loss(self, batch):
            with poptorch.Block("first", ipu_id=0):
                hidden = self.net[:2](batch[0])
            with poptorch.Block("second", ipu_id=1):
                return F.mse_loss(self.net[2](hidden), batch[1])

    def with_hooks(*ipus):
        model = Validated()
        for layer, ipu in zip(model.net, ipus):
            if ipu is not None:
                poptorch.BeginBlock(layer, ipu_id=ipu)
        return model

    if request.param == "with Block":
        return WithBlocks, 2
    return (lambda: with_hooks(None, None, 1), 2) if request.param == "BeginBlock" else (lambda: with_hooks(0, 1, 0), 3)


def test_a_pipelined_model_equals_the_cpu(placed):
    model, _ = placed
    cpu, ipu = fit_both(model, lambda: loader(40), val=lambda: loader(23), accumulate_grad_batches=5)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


def test_a_pipeline_below_its_minimums_is_sharded(placed, poptorch, caplog):
    model, stages = placed
    flags = {"strategy": IPUStrategy(inference_opts=poptorch.Options())}
    with caplog.at_level("INFO"):
        cpu, ipu = fit_both(model, val=loader, accumulate_grad_batches=2, ipu=flags)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)
    assert f"`accumulate_grad_batches={2 * stages - 1}` or more" in caplog.text
    assert f"`deviceIterations({stages})` or more" in caplog.text


def test_listed_stages_keep_their_minimum_and_the_native_update(poptorch):
    model, stages = Regressor(), poptorch.PipelinedExecution("first", "second")
    poptorch.BeginBlock(model.net[0], "first", ipu_id=0)
    poptorch.BeginBlock(model.net[2], "second", ipu_id=1)
    listing = poptorch.Options().setExecutionStrategy(stages)
    assert_refused(model, r"2 stages.*accumulate_grad_batches=3\)", strategy=IPUStrategy(training_opts=listing))
    assert_refused(model, "stages that the options list", strategy=IPUStrategy(training_opts=listing, whole_step=True))


def test_too_many_replicas_of_a_pipeline_are_refused(placed):
    most = IPUAccelerator.parse_devices(-1)
    message = f"need {2 * most} IPUs, but this machine offers {most}. Use at most {most // 2} replicas"
    assert_refused(placed[0](), message, loader(20 * most), devices=most, accumulate_grad_batches=5)


def test_sharded_execution_has_no_minimum(placed, poptorch):
    sharded = poptorch.Options().setExecutionStrategy(poptorch.ShardedExecution(poptorch.AutoStage.AutoIncrement))
    fit_both(placed[0], val=loader, ipu={"strategy": IPUStrategy(training_opts=sharded)})


def test_automatic_loss_scaling_in_the_options_stays_out_of_validation(poptorch):
    scaling = poptorch.Options()
    scaling.Training.setAutomaticLossScaling(True)
    flags = {"strategy": IPUStrategy(training_opts=scaling), "precision": 16}
    fit_both(Validated, lambda: loader(16), val=loader, ipu=flags, atol=1e-2)


def test_the_strategys_own_options_can_be_changed_before_a_fit():
    trainer = ipu_trainer(accumulate_grad_batches=2)
    trainer.strategy.training_opts.deviceIterations(2)
    trainer.fit(Regressor(), loader())
    assert trainer.global_step == 2

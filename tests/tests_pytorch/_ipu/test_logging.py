import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    Slope,
    Validated,
    assert_refused,
    cpu_trainer,
    fit_both,
    fit_with_replicas,
    ipu_trainer,
    loader,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


def test_logged_values_are_live():
    class Model(Slope):
        def training_step(self, batch, batch_idx):
            self.log("mean", batch.mean(), on_step=True, on_epoch=True, prog_bar=True)
            return super().training_step(batch, batch_idx)

    seen, checkpoint = [], ModelCheckpoint(monitor="mean_epoch")
    hooks = Hooks(on_train_batch_end=lambda module, *_: seen.append(module.trainer.progress_bar_metrics["mean_step"]))
    trainer = ipu_trainer(2, callbacks=[hooks, checkpoint], enable_checkpointing=True)
    trainer.fit(Model(), DataLoader(torch.tensor([0.0, 2, 1, 3, 2, 4])))
    assert seen == [0, 2, 1, 3, 2, 4]
    assert checkpoint.best_model_score == 2


class Scored(Regressor):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.classification.MulticlassAccuracy(2, average="macro")
        self.error, self.mean = torchmetrics.MeanSquaredError(), torchmetrics.MeanMetric()
        self.auroc = torchmetrics.classification.BinaryAUROC()
        classification = torchmetrics.classification
        self.group = torchmetrics.MetricCollection(
            [classification.MulticlassPrecision(2), classification.MulticlassRecall(2)], prefix="all_"
        )
        self.per_batch = self.group.clone(prefix="batch_")
        self.per_batch.add_metrics(torchmetrics.wrappers.ClasswiseWrapper(classification.MulticlassF1Score(2, 1, None)))

    def validation_step(self, batch, batch_idx):
        output, labels, loss = self(batch[0]), batch[1].argmax(1), self.loss(batch)
        self.log("loss", loss)
        for name in ("sum", "min", "max"):
            self.log(name, loss, reduce_fx=name)
        self.log("largest", output.max(), reduce_fx=torch.max)
        self.log("weighted", loss, batch_size=labels.sum() + 1)
        self.log("even", loss, batch_size=1)
        self.log("index", batch_idx * 1.0)
        self.log("percent", 100 * self.accuracy(output, labels).float())
        self.error.update(output, batch[1])
        self.mean(loss)
        self.auroc(output[:, 1].sigmoid(), labels)
        self.log_dict({"accuracy": self.accuracy, "error": self.error, "mean": self.mean, "auroc": self.auroc})
        self.group.update(output, labels)
        self.log_dict(self.group)
        self.log_dict(self.per_batch(output, labels))
        return loss

    test_step = validation_step


@pytest.mark.parametrize("stage", ["validate", "test"])
@pytest.mark.parametrize(("count", "r", "d"), [(10, 2, 1), (1, 4, 1), (23, 1, 1), (23, 2, 3), (24, 4, 2)])
def test_metrics_equal_the_cpus_for_any_size(stage, count, r, d):
    (expected,) = getattr(cpu_trainer(), stage)(Scored(), loader(count, 3), verbose=False)
    (actual,) = getattr(ipu_trainer(r, d), stage)(Scored(), loader(count, 3), verbose=False)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_a_metrics_step_value_is_that_of_the_last_batch():
    class Model(Slope):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()

        def training_step(self, batch, batch_idx):
            self.mean(batch)
            self.log("mean", self.mean, on_step=True, on_epoch=True)
            return super().training_step(batch, batch_idx)

    trainer = ipu_trainer(2)
    trainer.fit(Model(), DataLoader(torch.tensor([1.0, 3, 5, 7])))
    assert (trainer.callback_metrics["mean_step"], trainer.callback_metrics["mean_epoch"]) == (7, 4)


def test_a_value_is_logged_as_it_was_at_that_line():
    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("before", loss)
            loss += 1
            self.log("after", loss)
            return loss

    cpu, ipu = fit_both(Model)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


def test_host_hooks_log_the_steps_outputs():
    class Model(Validated):
        def validation_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "output": self(batch[0])}

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            self.log("loss", outputs["loss"])
            self.log("error", F.l1_loss(outputs["output"], batch[1]))

    (expected,) = cpu_trainer().validate(Model(), loader(23), verbose=False)
    (actual,) = ipu_trainer(4).validate(Model(), loader(23), verbose=False)
    assert actual == pytest.approx(expected)


def test_lists_and_attributes_get_every_batchs_values():
    class Model(Regressor):
        def on_validation_start(self):
            self.outputs, self.by_name, self.last, self.sizes = [], {}, None, []

        def validation_step(self, batch, batch_idx):
            self.outputs.append({"output": self(batch[0]).cpu(), "label": batch[1].argmax(1).to("cpu")})
            self.by_name.setdefault("loss", []).append(self.loss(batch))
            self.last = batch[0]
            self.sizes.append(len(batch[0]))

    expected, actual = Model(), Model()
    cpu_trainer().validate(expected, loader(23))
    ipu_trainer(4).validate(actual, loader(23))
    for name in ("outputs", "by_name", "last", "sizes"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name))


def test_early_stopping_stops_where_the_cpu_does():
    cpu, ipu = fit_both(
        Validated, val=loader, callbacks=lambda: [EarlyStopping("val_loss", min_delta=0.02, patience=1)], max_epochs=30
    )
    assert ipu.current_epoch == cpu.current_epoch < 30


@pytest.mark.parametrize(
    ("line", "error", "match"),
    [
        (lambda self, out, y: self.log("x", out), ValueError, "single element"),
        (lambda self, out, y: self.log("x", "text"), ValueError, "`str` values cannot be logged"),
    ],
)
def test_logging_that_cannot_work_fails_before_the_first_update(line, error, match):
    class Model(Scored):
        def training_step(self, batch, batch_idx):
            return line(self, self(batch[0]), batch[1])

    assert_refused(Model(), match, error=error)


def test_a_metric_may_be_the_loss():
    class Model(Scored):
        def training_step(self, batch, batch_idx):
            loss = self.error(self(batch[0]), batch[1])
            self.log("error", self.error, on_epoch=True)
            return loss

    cpu, ipu = fit_both(Model, accumulate_grad_batches=2, limit_val_batches=0)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


class Distance(torchmetrics.Metric):
    """It does not say that it is differentiable."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.zeros(()), "sum")

    def update(self, outputs, targets):
        self.total += (outputs - targets).abs().mean()

    def compute(self):
        return self.total


def with_metric(make_metric, step):
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.metric, self.seen = make_metric(), []

        def training_step(self, batch, batch_idx):
            return self.loss(batch) + step(self, self(batch[0]), batch[1])

    return Model


@pytest.mark.parametrize(
    "make_metric",
    [
        Distance,
        lambda: 1 - torchmetrics.CosineSimilarity("mean"),
        lambda: torchmetrics.MultioutputWrapper(torchmetrics.MeanSquaredError(), 2),
    ],
    ids=["own", "composed", "wrapped"],
)
def test_any_metric_may_be_part_of_the_loss(make_metric):
    fit_both(with_metric(make_metric, lambda self, outputs, targets: self.metric(outputs, targets).sum()))


def test_a_running_mean_is_refused_as_a_loss():
    model = with_metric(torchmetrics.MeanMetric, lambda self, outputs, targets: self.metric(outputs))
    assert_refused(model(), "`MeanMetric`.*needs a gradient")


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    "look",
    [lambda metric: metric.total, lambda metric: metric.update_count, lambda metric: metric.clone().compute()],
    ids=["state", "count", "clone"],
)
def test_a_step_sees_the_state_that_it_has_given_a_metric(look, replicas):
    def step(self, outputs, targets):
        self.metric.update(outputs.detach(), targets)
        self.seen.append(float(look(self.metric)))
        return 0

    cpu, ipu = fit_with_replicas(with_metric(Distance, step), replicas)
    assert ipu.lightning_module.seen == pytest.approx(cpu.lightning_module.seen, abs=1e-5)

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import SingleDeviceStrategy


class ForwardOnly(SingleDeviceStrategy):
    def optimize_batch(self, optimize, kwargs):
        return {"index": kwargs["batch_idx"], **self.training_step(*kwargs.values())}


def test_a_strategy_may_leave_out_the_backward_pass():
    seen = []

    class Model(BoringModel):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            seen.append((outputs["index"], self.layer.weight.grad))

    Trainer(accelerator="cpu", strategy=ForwardOnly(), barebones=True, max_epochs=1, limit_train_batches=2).fit(Model())
    assert seen == [(0, None), (1, None)]

from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.strategies.ipu import LightningIPUModule
from pytorch_lightning.trainer.states import RunningStage


class Echo(LightningModule):
    def forward(self, batch):
        return "forward", batch.dtype

    def training_step(self, batch):
        return "training", batch.dtype

    def validation_step(self, batch):
        return "validation", batch.dtype


@pytest.mark.parametrize(("precision", "dtype"), [(32, torch.float), (16, torch.half), ("mixed", torch.half)])
@pytest.mark.parametrize(
    ("stage", "called"),
    [(None, "forward"), (RunningStage.TRAINING, "training"), (RunningStage.SANITY_CHECKING, "validation")],
)
def test_lightning_ipu_module_warns_and_still_works(precision, dtype, stage, called):
    model = Echo()
    model.trainer = SimpleNamespace(state=SimpleNamespace(stage=stage))
    with pytest.deprecated_call(match="`LightningIPUModule` has been deprecated in v1.7.0"):
        wrapper = LightningIPUModule(model, precision)
    assert wrapper(torch.ones(1)) == (called, dtype)

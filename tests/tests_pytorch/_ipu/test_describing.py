"""A user can see what the device computes, what the host does, and why a step was compiled."""

import torch

from tests_pytorch.helpers.ipu import Regressor, ipu_trainer, loader, with_step
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


def test_each_program_has_its_reason_and_the_users_lines():
    trainer = ipu_trainer()
    trainer.fit(Regressor(), loader(10))
    first, second = trainer.strategy.describe_programs().split("\n\n")
    assert first.splitlines()[:2] == ["`training_step`, compiled because this is its first batch", "On the device:"]
    assert "return self.net(inputs)\n    %0: float32[4, 4] = input from the host" in first
    assert "float32[4, 8] = linear(%0, net.0.weight, net.0.bias)" in first
    assert "and updates 4 weights" in first
    assert "compiled because the epoch's last batches are fewer or shorter" in second
    assert "float32[2, 8] = linear(" in second


def test_a_tail_stands_under_the_host():
    def step(self, batch, batch_idx):
        return torch.fft.rfft(self(batch[0])).abs().mean()

    trainer = ipu_trainer()
    trainer.fit(with_step(step)(), loader(8))
    on_device, on_host = trainer.strategy.describe_programs().split("On the host")
    assert "net.0.weight becomes %" in on_device
    assert "= fft_rfft(" in on_host
    assert "= fft_rfft(" not in on_device

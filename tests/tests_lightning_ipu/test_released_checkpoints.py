"""A checkpoint that the first release wrote, with two replicas and two accumulation steps, after one epoch of Adam."""

from pathlib import Path

from tests_pytorch.helpers.ipu import Regressor, adam, assert_same_weights, cpu_trainer, ipu_trainer, loader
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


def test_it_resumes_to_the_cpus_weights():
    expected, actual, trainer = (
        Regressor(adam),
        Regressor(adam),
        ipu_trainer(2, accumulate_grad_batches=2, max_epochs=3),
    )
    cpu_trainer(accumulate_grad_batches=4, max_epochs=3).fit(expected, loader(48))
    trainer.fit(actual, loader(48), ckpt_path=Path(__file__).with_name("first_release.ckpt"))
    assert_same_weights(actual, expected)
    assert (trainer.global_step, trainer.fit_loop.epoch_loop.total_batch_idx) == (9, 35)

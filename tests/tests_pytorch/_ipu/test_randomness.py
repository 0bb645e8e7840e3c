"""The device's dropout masks are not the CPU's, but they repeat where the CPU's do, and nowhere else."""

import pytest
import torch
import torch.nn.functional as F

from tests_pytorch.helpers.ipu import Hooks, Regressor, Validated, cpu_trainer, ipu_trainer, loader
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


class Draws(Regressor):
    def __init__(self):
        super().__init__()
        self.drawn = []

    def noise(self, batch):
        return F.dropout1d(self.net[0].weight.detach().view(1, 32, 1) * 0 + 1, 0.5).flatten()

    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch) * (2 if self.current_epoch else 1), "noise": self.noise(batch)}

    def validation_step(self, batch, batch_idx):
        return {"noise": self.noise(batch)}

    def on_train_batch_end(self, outputs, *_):
        self.drawn.append(outputs["noise"].tolist())

    on_validation_batch_end = on_train_batch_end


def reseed(*_):
    torch.manual_seed(7)


def rewinding():
    states = []

    def rewind(*_):
        states.append(torch.get_rng_state())
        torch.set_rng_state(states[0])

    return {"on_train_epoch_end": rewind}


def seeded_aside():
    states = []
    return {
        "on_validation_start": lambda _: (states.append(torch.get_rng_state()), reseed()),
        "on_validation_end": lambda _: torch.set_rng_state(states.pop()),
    }


@pytest.mark.parametrize(
    "hooks",
    [dict, lambda: {"on_validation_start": reseed}, lambda: {"on_train_batch_start": reseed}, rewinding, seeded_aside],
    ids=["no seed", "each validation", "each batch", "rewound", "aside"],
)
def test_noise_repeats_where_the_cpus_does(hooks):
    patterns = []
    for make_trainer in (cpu_trainer, ipu_trainer):
        model, trainer = Draws(), make_trainer(callbacks=Hooks(**hooks()), max_epochs=3)
        trainer.fit(model, loader(12), loader(6))  # the last validation batch has its own program
        trainer.validate(model, loader(4), verbose=False)
        patterns.append([model.drawn.index(each) for each in model.drawn])
    assert patterns[1] == patterns[0]


def test_a_seed_gives_the_same_noise_in_another_run_and_another_seed_does_not():
    drawn = []
    for seed in (1, 2, 1):
        model = Draws()
        torch.manual_seed(seed)
        ipu_trainer().validate(model, loader(4), verbose=False)
        drawn += model.drawn
    assert drawn[0] == drawn[2] != drawn[1]


def test_a_model_without_noise_leaves_the_generator_as_the_cpu_does():
    states = []
    for make_trainer in (cpu_trainer, ipu_trainer):
        trainer = make_trainer()
        trainer.fit(Validated(), loader(shuffle=True), loader())
        trainer.save_checkpoint("saved.ckpt")
        states.append(torch.get_rng_state())
        model = Validated()
        torch.manual_seed(3)
        make_trainer(max_epochs=2).fit(model, loader(shuffle=True), loader(), ckpt_path="saved.ckpt")
        states.append(torch.get_rng_state())
    torch.testing.assert_close(states[2:], states[:2])


def test_noise_on_the_device_changes_no_number_on_the_host():
    def draw(*_):
        for dtype in (torch.float, torch.double, torch.bfloat16):
            drawn.extend([torch.randn(1, dtype=dtype), torch.randn(17, dtype=dtype), torch.rand(1, dtype=dtype)])
        drawn.extend([torch.empty(1).log_normal_(), torch.distributions.Gamma(2.0, 1.0).sample(), torch.initial_seed()])

    drawn, model = [], Draws()
    ipu_trainer(callbacks=Hooks(on_train_batch_end=draw)).fit(model, loader(12))
    on_ipu, drawn = drawn, []
    cpu_trainer(callbacks=Hooks(on_train_batch_end=draw)).fit(Regressor(), loader(12))
    torch.testing.assert_close(on_ipu, drawn, atol=0, rtol=0)
    assert len(set(map(tuple, model.drawn))) == 3


@pytest.mark.parametrize("hooks", [{}, {"on_validation_start": reseed}, {"on_train_epoch_start": reseed}])
def test_a_resumed_run_draws_what_the_whole_run_does(hooks):
    def save(module):
        module.trainer.save_checkpoint(f"{module.current_epoch}.ckpt")

    whole, resumed = Draws(), Draws()
    ipu_trainer(callbacks=Hooks(on_train_epoch_end=save, **hooks), max_epochs=2).fit(whole, loader(12), loader(4))
    torch.manual_seed(99)
    ipu_trainer(callbacks=Hooks(**hooks), max_epochs=2).fit(resumed, loader(12), loader(4), ckpt_path="0.ckpt")
    assert resumed.drawn[-4:] == whole.drawn[4:]


def test_a_checkpoint_with_the_devices_own_state_goes_on_from_it(poptorch):
    class Plain(torch.nn.Module):
        def forward(self, inputs):
            return (torch.rand(32) >= 0.5) * 2.0 + 0 * inputs.sum()

    executor = poptorch.inferenceModel(Plain(), poptorch.Options().randomSeed(5))
    executor(torch.ones(1))
    seed, *state = executor.rng_state
    expected = [executor(torch.ones(1)).tolist() for _ in range(4)]
    executor.destroy()
    trainer = ipu_trainer()
    trainer.fit(Draws(), loader(8))
    trainer.save_checkpoint("1.ckpt")
    checkpoint = torch.load("1.ckpt")
    extra = {"seed": str(seed), "rng_state": torch.tensor(state), "variables": {}}
    checkpoint["optimizer_states"][0]["ipu_extra_state"] = [extra]
    torch.save(checkpoint, "1.ckpt")

    drawn = []
    for epochs in (2, 3):
        model, trainer = Draws(), ipu_trainer(max_epochs=epochs)
        trainer.fit(model, loader(8), ckpt_path=f"{epochs - 1}.ckpt")
        trainer.save_checkpoint(f"{epochs}.ckpt")
        drawn += model.drawn
    assert drawn == expected
    model = Draws()
    ipu_trainer(max_epochs=2, callbacks=Hooks(on_train_batch_start=reseed)).fit(model, loader(8), ckpt_path="1.ckpt")
    assert model.drawn[0] == model.drawn[1]

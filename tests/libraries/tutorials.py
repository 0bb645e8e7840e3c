"""The kinds of program that Lightning's tutorials teach, in plain torch."""

import copy
import random
from collections import deque

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from .programs import Trained, images, program

KIND = "Lightning's tutorials"


def points():
    return DataLoader(TensorDataset(torch.randn(32, 4)), 8)


def perceptron(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.SiLU(), nn.Linear(16, outputs))


@program(KIND, "Variational autoencoder")
def autoencoder(fit):
    def loss(parts, batch):
        mean, spread = parts[0](batch[0]).chunk(2, 1)
        posterior = distributions.Normal(mean, F.softplus(spread))
        likelihood = distributions.StudentT(F.softplus(spread[:, :1]) + 2, parts[1](posterior.rsample()))
        return (
            distributions.kl_divergence(posterior, distributions.Normal(0, 1)).mean()
            - likelihood.log_prob(batch[0]).mean()
        )

    return fit(Trained(nn.ModuleList([perceptron(4, 4), perceptron(2, 4)]), loss), points(), points())


@program(KIND, "Normalizing flow")
def flow(fit):
    def loss(parts, batch):
        kept, changed = parts[0](batch[0]).chunk(2, 1)
        scale, shift = parts[1](kept).chunk(2, 1)
        latent = torch.cat([kept, changed * scale.tanh().exp() + shift], 1)
        return (latent.square().sum(1) / 2 - scale.tanh().sum(1)).mean() - torch.slogdet(parts[0].weight)[1]

    return fit(Trained(nn.ModuleList([nn.Linear(4, 4), perceptron(2, 4)]), loss), points(), points())


@program(KIND, "Energy model with Langevin sampling", quick=True)
def energy(fit):
    def loss(network, batch):
        samples = torch.randn_like(batch[0]).requires_grad_()
        network.requires_grad_(False)
        for _ in range(3):
            network(samples).sum().backward()
            samples.data.add_(-samples.grad.data.clamp_(-0.3, 0.3) + 0.01 * torch.randn_like(samples))
            samples.grad.detach_().zero_()
        network.requires_grad_(True)
        return network(batch[0]).mean() - network(samples.detach()).mean()

    return fit(Trained(perceptron(4, 1), loss), points())


@program(KIND, "Convolutional GAN")
def gan(fit):
    class Gan(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator = nn.Sequential(
                nn.ConvTranspose2d(4, 6, 4, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.ConvTranspose2d(6, 3, 4, 2, 1)
            )
            first = nn.utils.spectral_norm(nn.Conv2d(3, 6, 4, 2, 1))
            self.critic = nn.Sequential(first, nn.LeakyReLU(0.2), nn.Conv2d(6, 1, 4), nn.Flatten(0), nn.Sigmoid())

        def training_step(self, batch, batch_idx):
            noise, ones = torch.randn(len(batch[0]), 4, 1, 1).type_as(batch[0]), torch.ones(len(batch[0]))
            losses = [
                lambda: F.binary_cross_entropy(self.critic(self.generator(noise)), ones),
                lambda: (
                    F.binary_cross_entropy(self.critic(batch[0]), ones)
                    + F.binary_cross_entropy(self.critic(self.generator(noise).detach()), ones * 0)
                ),
            ]
            for optimizer, loss in zip(self.optimizers(), losses):
                self.toggle_optimizer(optimizer)
                self.manual_backward(loss())
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.Adam(each.parameters(), 1e-3, eps=1e-5) for each in (self.generator, self.critic)]

    return fit(Gan(), images(8))


@program(KIND, "LSTM with truncated backpropagation")
def truncated(fit):
    class Recurrent(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.lstm = False, nn.LSTM(2, 2, batch_first=True)

        def training_step(self, batch, batch_idx):
            state, optimizer = None, self.optimizers()
            for part in batch[0].split(4, 1):
                output, state = self.lstm(part[:, :-1], state)
                self.manual_backward(F.mse_loss(output, part[:, 1:]))
                optimizer.step()
                optimizer.zero_grad()
                state = [each.detach() for each in state]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    return fit(Recurrent(), DataLoader(TensorDataset(torch.randn(16, 8, 2)), 4))


@program(KIND, "Deep Q-learning")
def q_learning(fit):
    memory = deque((torch.randn(4), index % 2, float(index % 3), torch.randn(4)) for index in range(20))

    class Replay(IterableDataset):
        def __iter__(self):
            return iter(random.sample(list(memory), 16))

    class Learner(Trained):
        def training_step(self, batch, batch_idx):
            state = torch.randn(4)
            action = int(self.network(state[None]).argmax(1).item()) if random.random() < 0.7 else 0
            memory.append((state, action, float(state[action]), state.roll(1)))
            states, actions, rewards, following = batch
            with torch.no_grad():
                expected = rewards.float() + 0.9 * self.target(following).max(1)[0]
            if self.global_step % 3 == 0:
                self.target.load_state_dict(self.network.state_dict())
            return F.mse_loss(self.network(states).gather(1, actions.unsqueeze(1)).squeeze(1), expected)

    module = Learner(perceptron(4, 2), None)
    module.target = copy.deepcopy(module.network)
    return fit(module, DataLoader(Replay(), 4))


@program(KIND, "Transformer with a causal mask")
def language_model(fit):
    def loss(parts, batch):
        mask = nn.Transformer.generate_square_subsequent_mask(7)
        hidden = parts[1](parts[0](batch[0][:, :-1]), mask=mask)
        return F.cross_entropy(F.linear(hidden, parts[0].weight).transpose(1, 2), batch[0][:, 1:], label_smoothing=0.1)

    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), 2)
    data = DataLoader(TensorDataset(torch.randint(20, (16, 8))), 4)
    return fit(Trained(nn.ModuleList([nn.Embedding(20, 8), layers]), loss), data, data)


@program(KIND, "Prototypical network")
def prototypes(fit):
    def loss(network, batch):
        features, labels = network(batch[0]), batch[1]
        classes = torch.unique(labels)
        centres = torch.stack([features[:6][labels[:6] == each].mean(0) for each in classes])
        return F.cross_entropy(-torch.cdist(features[6:], centres), (labels[6:, None] == classes).long().argmax(1))

    data = DataLoader(TensorDataset(torch.randn(48, 4), torch.arange(48) % 3 + torch.arange(48) // 12), 12)
    return fit(Trained(perceptron(4, 3), loss), data, data)

"""Corners of torch that libraries rely on: tensor subclasses, addresses, masks and rarely used arguments."""

import inspect
import threading
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning._ipu.base import errors
from pytorch_lightning._ipu.tape.patches import without_torch_compile
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import Hooks, Regressor, cpu_trainer, fit_both, ipu_trainer, loader, with_step
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


class Tagged(torch.Tensor):
    """Passes its tag on, and has its own idea of ``tanh``."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(torch.sin if func is torch.tanh else func, types, args, kwargs)
        if isinstance(result, cls):
            result.tag = next((each.tag for each in args if hasattr(each, "tag")), None)
        return result


def tagged(tensor, tag):
    tensor = tensor.as_subclass(Tagged)
    tensor.tag = tag
    return tensor


def from_the_batch(self, batch, batch_idx):
    outputs = self(batch[0])
    assert (type(outputs), outputs.tag) == (Tagged, batch_idx)
    self.kept.append(outputs.detach())
    loss = F.mse_loss(outputs, batch[1])
    self.log("loss", loss, batch_size=4)
    return loss


def from_an_activation(self, batch, batch_idx):
    hidden = self.net[0](batch[0].as_subclass(torch.Tensor))
    view = tagged(hidden, batch_idx)
    assert view.mul_(2) is view
    self.kept.append(torch.tanh(view).detach())
    return (torch.tanh(view) + hidden).square().mean()


def from_the_constructor(self, batch, batch_idx):
    outputs = self(batch[0].as_subclass(torch.Tensor))
    target = torch.Tensor._make_subclass(Tagged, outputs * 0.5)
    target.tag = batch_idx
    self.kept.append(target)
    return F.mse_loss(outputs, target)


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("step", [from_the_batch, from_an_activation, from_the_constructor])
def test_a_subclass_keeps_its_class_its_attributes_and_its_handler(step, whole_step):
    def make():
        model = with_step(step)()
        model.kept = []
        return model

    def data():
        return DataLoader(
            [(tagged(inputs, index), targets) for index, (inputs, targets) in enumerate(loader(16))], None
        )

    ipu = {"strategy": IPUStrategy(whole_step=True)} if whole_step else {}
    expected, found = (each.lightning_module.kept for each in fit_both(make, data, accumulate_grad_batches=2, ipu=ipu))
    assert [(type(each), each.tag) for each in found] == [(Tagged, index) for index in range(4)]
    torch.testing.assert_close(torch.stack(found), torch.stack(expected))


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is F.linear else result


def fit_within_a_mode(make_trainer, model):
    with Doubling():
        make_trainer().fit(model, loader())


def fit_with_a_mode_between_hooks(make_trainer, model):
    stack = ExitStack()
    hooks = Hooks(
        on_train_batch_start=lambda module, batch, index: index % 3 and stack.enter_context(Doubling()),
        on_train_batch_end=lambda *_: stack.close(),
    )
    make_trainer(callbacks=hooks).fit(model, loader())


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("fit", [fit_within_a_mode, fit_with_a_mode_between_hooks])
def test_a_function_mode_from_outside_the_step_changes_its_calls(fit, whole_step):
    expected, actual = Regressor(), Regressor()
    fit(cpu_trainer, expected)
    fit(partial(ipu_trainer, strategy=IPUStrategy(whole_step=whole_step)), actual)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    assert torch.overrides._get_current_function_mode_stack() == []


class CountingProducts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten.addmm.default
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("counted_batch", [0, 6])
def test_a_dispatch_mode_that_would_miss_the_devices_operators_is_refused(counted_batch):
    def step(self, batch, batch_idx):
        with CountingProducts() if batch_idx == counted_batch else ExitStack():
            return F.mse_loss(self(batch[0]), batch[1])

    expected, actual = Regressor(), with_step(step)()
    cpu_trainer(limit_train_batches=counted_batch).fit(expected, loader())
    with pytest.raises(MisconfigurationException, match=r"(?s)`CountingProducts` is a `TorchDispatchMode`.*\.py:\d+"):
        ipu_trainer().fit(actual, loader())
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_a_dispatch_mode_in_a_hook_counts_as_on_the_cpu():
    def count_products(make_trainer):
        mode = CountingProducts()

        def forward_in_mode(module, *_):
            with mode:
                module(next(iter(loader()))[0])

        hooks = Hooks(on_train_start=forward_in_mode, on_train_batch_end=forward_in_mode)
        make_trainer(callbacks=hooks).fit(Regressor(), loader())
        return mode.count

    assert count_products(ipu_trainer) == count_products(cpu_trainer) > 0


def test_bitwise_operators_take_numbers():
    def step(self, batch, batch_idx):
        outputs = self(batch[0])
        total = 0
        for signs in (batch[1] > 0, outputs > 0):
            bits = signs.byte()
            bits ^= 2
            total = total + (bits ^ 1) + (bits | 4) + (1 & bits) + (signs ^ True) + torch.bitwise_xor(bits.long(), 5)
        return (outputs * (total + (batch[1].long() << 1) + batch[1] % 0.3)).mean()

    fit_both(with_step(step))


@pytest.mark.parametrize("changes", [False, True])
def test_a_mask_with_the_lowest_float32_reaches_a_float16_operator(changes):
    def step(self, batch, batch_idx):
        scores = self.net[0](batch[0]).repeat(40, 1)
        is_masked = torch.arange(8).expand(160, 8) > (3 + batch_idx % 2 if changes else 3)
        scores += is_masked * torch.finfo(torch.float).min
        return scores.softmax(1).square().mean()

    fit_both(with_step(step), ipu={"precision": "16-mixed"}, atol=1e-3)


HUBER = {"weight": torch.arange(8.0).view(4, 2)} if "weight" in inspect.signature(F.huber_loss).parameters else {}


@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_a_loss_keeps_its_other_arguments_when_a_setting_changes():
    def step(self, batch, batch_idx):
        outputs, targets, setting = self(batch[0]), batch[1], 0.3 + batch_idx / 16
        return 0.1 * (
            F.huber_loss(outputs, targets, delta=setting, **HUBER)
            + F.smooth_l1_loss(outputs, targets, size_average=False, beta=setting)
            + F.margin_ranking_loss(outputs, targets, targets.sign(), setting, reduce=False)[0].sum()
            + F.triplet_margin_loss(outputs, targets, -targets, setting, size_average=False)
        )

    fit_both(with_step(step))


def test_addresses_tell_which_tensors_share_memory():
    def step(self, batch, batch_idx):
        hidden, weight = self.net[0](batch[0]), self.net[0].weight
        tensors = [hidden, hidden.t(), hidden.detach(), hidden[1], hidden[batch_idx % 4], hidden * 1, hidden.clone()]
        addresses = [each.data_ptr() for each in (*tensors, weight, weight.data, weight[1], weight[1:])]
        self.seen = [*getattr(self, "seen", []), list(map(addresses.index, addresses))]
        return self.loss(batch)

    cpu, ipu = fit_both(with_step(step))
    assert ipu.lightning_module.seen == cpu.lightning_module.seen


def test_an_encoders_evaluation_has_torchs_length_if_every_row_is_padded():
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.net = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)

        def predict_step(self, batch, batch_idx):
            return self.net(batch[0].view(2, 4, 4), src_key_padding_mask=torch.arange(4) >= torch.tensor([[3], [2]]))

    cpu, ipu = (trainer.predict(Model(), loader(16, 8)) for trainer in (cpu_trainer(), ipu_trainer()))
    torch.testing.assert_close(ipu, cpu)


def test_a_folder_of_the_users_may_have_the_name_of_a_package():
    namespace = {"__name__": "project.lightning.model", "errors": errors}
    exec(compile("line = errors.users_line()", "/project/torch/lightning/model.py", "exec"), namespace)
    assert namespace["line"] == ("/project/torch/lightning/model.py", 1)


def test_the_compiler_is_enabled_again_after_steps_that_overlap_in_two_threads():
    from torch._dynamo import config

    has_begun, may_end, seen = threading.Event(), threading.Event(), []

    def other():
        with without_torch_compile():
            has_begun.set()
            may_end.wait()
            seen.append(bool(config.disable))
        seen.append(bool(config.disable))

    thread = threading.Thread(target=other)
    with without_torch_compile():
        thread.start()
        has_begun.wait()
    may_end.set()
    thread.join()
    assert seen == [True, False]
    assert config.disable is False

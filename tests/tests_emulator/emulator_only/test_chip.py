"""What PopART and the chip do below PopTorch's front end, as read from their source."""

import math
import threading

import poptorch
import pytest
import torch
from torch import nn

from poptorch_emulator import DiffersFromTorchWarning, UnsupportedOperatorWarning, record, record_programs
from poptorch_emulator.device import checks
from tests_emulator.helpers import Step, close, infer, line, options, t, total, train


@pytest.mark.parametrize(("switch", "expected"), [("0", 65504), ("1", math.inf)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.half() * 60000 * 2,
        lambda x: (x * 1e6).half(),
        lambda x: (x.half() * 60000).mul_(2),
        lambda x: x.half().clone().copy_(x * 1e6),
    ],
)
def test_an_overflow_saturates_unless_the_switch_is_on(function, switch, expected, monkeypatch):
    monkeypatch.setenv("POPTORCH_EMULATOR_INFINITIES", switch)
    assert infer(function)(t(1, -1)).tolist() == [expected, -expected]


def test_an_infinity_stays_one_and_the_checks_trap_an_overflow():
    assert infer(lambda x: x.half())(t(math.inf, 1e6)).tolist() == [math.inf, 65504]
    checked = options()
    checked.Precision.enableFloatingPointExceptions(True)
    with pytest.raises(poptorch.Error, match="Floating point"):
        infer(lambda x: x.half(), checked)(t(1e6))


def test_a_mean_sums_and_counts_in_float16():
    assert infer(lambda x: x.mean())(torch.full([1024], 100.0).half()).item() == pytest.approx(65504 / 1024, rel=1e-3)
    model = Step(lambda m, x: total((m.w * x).mean())).half()
    train(model)(torch.ones(70_000).half())
    assert model.w == 1


@pytest.mark.parametrize(
    ("steps", "accum_type", "moves"), [(1, torch.float, 0), (2, torch.float, 1), (1, torch.half, 1)]
)
def test_adam_unscales_in_the_gradients_type_without_an_accumulator(steps, accum_type, moves):
    model = Step(lambda m, x: total((m.w * x).float() * 1e-8), w=(0.0,)).half()
    optimizer = poptorch.optim.Adam(model.parameters(), 1.0, eps=1e-12, loss_scaling=2.0**14, accum_type=accum_type)
    train(model, options(steps=steps), optimizer)(torch.ones(steps).half())
    close(model.w, [-moves], 1e-2)


def test_the_norm_of_float16_gradients_ends_at_256():
    model = line().half()
    train(model, None, poptorch.optim.SGD(model.parameters(), 1.0, max_grad_norm=1.0))(t(1024).half())
    close(model.w, [-4.0], 1e-2)


@pytest.mark.parametrize(
    ("function", "cause"), [(lambda x: x.cumsum(0), "convolution"), (lambda x: x * x.new_full([1], 2).log(), "fold")]
)
def test_forms_that_fail_only_in_float16(function, cause):
    infer(function)(t(1, 2))
    with pytest.warns(UnsupportedOperatorWarning, match=cause):
        infer(function)(t(1, 2).half())


@pytest.mark.parametrize("scaled", [lambda x, by: x * by, lambda x, by: x * torch.tensor([float(by)])])
def test_the_cache_does_not_see_the_values_of_constants(scaled, tmp_path):
    def run(factor, *inputs):
        return infer(lambda x: scaled(x, factor), options().enableExecutableCaching(str(tmp_path)))(t(*inputs)).tolist()

    with record() as traffic:
        assert [run(2.0, 1), run(3.0, 5), run(3.0, 5, 5)] == [[2], [10], [15, 15]]
    assert traffic.cache_hits == 1
    for entry in tmp_path.iterdir():
        entry.write_bytes(b"cut short")
    assert run(3.0, 5) == [15]


def test_the_reserved_ipus_must_divide_by_the_replicas():
    with pytest.raises(poptorch.Error, match="divisible by the replication factor"):
        infer(torch.neg, options(replicas=3).autoRoundNumIPUs(True))(t(1, 2, 3))


def on_ipus(*ipus):
    def step(x):
        for ipu in ipus:
            poptorch.Block.start(ipu_id=ipu)
            x = -x
        return x

    return step


@pytest.mark.parametrize(("ipus", "hits"), [((0, 1), 1), ((0, 1, 2), 0)])
def test_an_offline_target_is_not_rounded_up(ipus, hits, tmp_path):
    online = options(4).autoRoundNumIPUs(True).enableExecutableCaching(str(tmp_path))
    infer(on_ipus(*ipus), online.clone().useOfflineIpuTarget()).compile(torch.ones(4))
    with record() as traffic:
        infer(on_ipus(*ipus), online)(torch.ones(4))
    assert traffic.cache_hits == hits


def test_under_poprun_a_lone_executor_needs_popdist(monkeypatch):
    import popdist

    monkeypatch.setenv("POPDIST_NUM_TOTAL_REPLICAS", "2")
    monkeypatch.setattr(popdist, "_is_initialized", False)
    with pytest.raises(poptorch.Error, match="popdist.init"):
        infer(torch.neg)(t(1))
    popdist.init()
    with pytest.raises(poptorch.Error, match="waits for all instances"):
        infer(torch.neg)(t(1))
    assert popdist.execute_on_instances({0}, infer(torch.neg), t(1)) == -1


def test_a_trace_changes_the_factories_of_other_threads():
    errors = []

    def make():
        try:
            torch.zeros(1)
        except (ImportError, RuntimeError) as error:
            errors.append(error)

    def step(x):
        thread = threading.Thread(target=make)
        thread.start()
        thread.join()
        return -x

    infer(step)(t(1))
    make()
    assert len(errors) == 1


def test_large_weights_need_a_file_of_their_own(monkeypatch, tmp_path):
    monkeypatch.setattr(checks, "_LARGEST_MESSAGE", 7)
    with pytest.raises(poptorch.Error, match="saveInitializersToFile"):
        infer(line((1.0, 2.0)))(t(1))
    external = options()
    external._Popart.set("saveInitializersToFile", str(tmp_path / "weights"))
    assert infer(line((1.0, 2.0)), external)(t(1)) == 3


def test_a_serialized_product_slices_the_update_of_its_weight():
    def step(model, x):
        mode = poptorch.MatMulSerializationMode.OutputChannels
        return total(poptorch.serializedMatMul(x, model.w.to(x.dtype).t(), mode, 2))

    model = Step(step, torch.ones(2, 2))
    optimizer = poptorch.optim.Adam(model.parameters())
    train(model, None, optimizer)(torch.ones(1, 2))
    assert "Accl1___w" not in optimizer.state_dict()["ipu_state"]
    with pytest.raises(poptorch.Error, match="drops the gradient of the cast"):
        train(Step(step, torch.ones(2, 2)))(torch.ones(1, 2).half())


def test_a_pipeline_recomputes_with_a_buffer_that_has_changed():
    def step(model, x, keep):
        poptorch.Block.start(ipu_id=0)
        old = keep(model.seen * 1)
        model.seen.copy_(old + 1)
        hidden = model.w * old * x
        poptorch.Block.start(ipu_id=1)
        return total(hidden)

    def run(keep):
        train(Step(lambda m, x: step(m, x, keep), seen=torch.ones(1)), options(steps=3))(torch.ones(3))

    run(poptorch.recomputationCheckpoint)
    with pytest.warns(DiffersFromTorchWarning, match="changed the buffer seen"):
        run(torch.clone)


def test_the_size_of_a_program():
    model = Step(lambda m, x: m.layer(x.float()) * (torch.ones(1) + 1).expand(2, 50), layer=nn.Linear(3, 50))
    with record_programs() as programs:
        infer(model)(torch.ones(2, 3).half())
    assert programs == [({"_to_copy": 1, "t": 1, "mm": 1, "add": 1, "mul": 1}, 400, 24)]

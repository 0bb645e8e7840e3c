import poptorch
import pytest
import torch
import torch.nn.functional as F

from tests_emulator.helpers import Step, close, executors, infer, line, options, t, total, train


def load(*args):
    executors.append(poptorch.load(*args))
    return executors[-1]


def noisy(model, x):
    return total(F.dropout(model.w * x) ** 2)


def test_a_loaded_executor_goes_on_where_the_saved_one_stood(tmp_path):
    model, x, path = Step(noisy, torch.randn(16)), torch.randn(16), str(tmp_path / "new" / "model.bin")
    original = train(model, options().randomSeed(3), poptorch.optim.Adam(model.parameters(), lr=0.1))
    original(x)
    original.save(path)
    loaded = load(path)
    assert loaded.isCompiled()
    for _ in range(2):
        close(loaded(x), original(x))
    close(loaded.model.w, model.w)


def test_what_is_compiled_offline_runs_when_loaded(tmp_path):
    offline = infer(line((2.0,)), options(2).useOfflineIpuTarget())
    offline.compileAndExport(str(tmp_path), t(0, 0))
    for action in (lambda: offline(t(0, 0)), offline.attachToDevice):
        with pytest.raises(AssertionError, match="offline"):
            action()
    on_demand = lambda opts: opts.connectionType(poptorch.ConnectionType.OnDemand)
    loaded = load(str(tmp_path / "model.poptorch"), on_demand)
    assert not loaded.isAttachedToDevice()
    assert loaded(t(1, 2)).tolist() == [2, 4]


def test_an_executable_without_its_model_takes_the_weights_of_another(tmp_path):
    path = str(tmp_path / "model.bin")
    first = infer(line((2.0,)))
    first.compile(t(0))
    first.save(path, export_model=False, save_rng_state=False)
    with pytest.raises(AssertionError, match="export_model=False"):
        poptorch.load(path)
    second = infer(line((3.0,)))
    second.loadExecutable(path)
    assert second(t(1)) == 3
    with pytest.raises(poptorch.Error, match="Shape mismatch"):
        second(t(1, 2))


def test_only_a_compiled_executor_saves(tmp_path):
    with pytest.raises(poptorch.Error, match="not been compiled"):
        infer(line()).save(str(tmp_path / "model.bin"))


@pytest.mark.parametrize("damage", [lambda content: content[:-20], lambda content: b"other" + content])
def test_a_damaged_file_is_refused(tmp_path, damage):
    path = tmp_path / "model.bin"
    infer(line()).compileAndExport(str(path), t(0))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(poptorch.Error):
        poptorch.load(str(path))


def test_another_version_is_refused(tmp_path, monkeypatch):
    path = str(tmp_path / "model.bin")
    infer(line()).compileAndExport(path, t(0))
    monkeypatch.setattr(poptorch, "__version__", "0.0")
    with pytest.raises(poptorch.Error, match="version mismatch"):
        infer(line()).loadExecutable(path)

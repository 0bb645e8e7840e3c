"""The scripts of `test_hook.py`. Each starts in an interpreter that has imported neither Lightning nor PopTorch."""

import os
import pickle
import subprocess
import sys
import types
import warnings
from importlib import import_module, reload
from unittest import mock

import pytest
from lightning_utilities.core.imports import RequirementCache

from tests_lightning_ipu.interpreters import ROOTS, TRAIN

SCENARIOS = {}
IPU_CHOICES = ({"accelerator": "ipu"}, {"strategy": "ipu"}, {"accelerator": "ipu", "strategy": "ipu_strategy"})


def scenario(**variables):
    def add(function):
        SCENARIOS[function.__name__] = variables
        return function

    return add


def train(root, **arguments):
    namespace = {}
    exec(TRAIN, namespace)
    return namespace["train"](root, **arguments)


def trainer(root, **arguments):
    return import_module(root).Trainer(logger=False, **arguments)


def assert_on_ipu(root, trainer):
    assert type(trainer.accelerator) is import_module(f"{root}.accelerators.ipu").IPUAccelerator
    assert type(trainer.strategy) is import_module(f"{root}.strategies.ipu").IPUStrategy
    assert type(trainer.precision_plugin) is import_module(f"{root}.plugins.precision.ipu").IPUPrecision


def assert_exports(root):
    for package, module, name in [
        ("accelerators", "accelerators.ipu", "IPUAccelerator"),
        ("strategies", "strategies.ipu", "IPUStrategy"),
        ("strategies", "strategies.ddp_step_sync", "StepSyncDDPStrategy"),
        ("plugins", "plugins.precision.ipu", "IPUPrecision"),
        ("plugins", "plugins.precision.ipu", "IPUPrecisionPlugin"),
        ("plugins.precision", "plugins.precision.ipu", "IPUPrecision"),
        ("plugins.precision", "plugins.precision.ipu", "IPUPrecisionPlugin"),
    ]:
        exported = getattr(import_module(f"{root}.{package}"), name)
        assert exported is getattr(import_module(f"{root}.{module}"), name)
        assert exported.__module__ == f"{root}.{module}"
        assert pickle.loads(pickle.dumps(exported)) is exported
    assert not hasattr(import_module(f"{root}.strategies"), "NoSuchStrategy")


def assert_cli_works(root):
    cli = import_module(f"{root}.cli").LightningCLI
    model = import_module(f"{root}.demos.boring_classes").BoringModel
    by_class = ["--trainer.strategy", "IPUStrategy", "--trainer.strategy.device_iterations", "2"]
    for arguments, iterations in ((["--trainer.accelerator", "ipu"], 1), (by_class, 2)):
        with mock.patch("sys.argv", ["script.py", *arguments]):
            made = cli(model, run=False).trainer
        assert_on_ipu(root, made)
        assert made.strategy.device_iterations == iterations


@scenario(POPTORCH_EMULATOR=1)
def lightning_first():
    for root in ROOTS:
        train(root, accelerator="cpu")
        assert not {"poptorch", "poptorch_emulator", f"{root}.strategies.ipu"} & sys.modules.keys()
        plugin = import_module(f"{root}.plugins").DoublePrecision()
        assert trainer(root, accelerator="cpu", plugins=iter([plugin])).precision_plugin is plugin
    for root in ROOTS:
        assert_cli_works(root)
        for choice in (*IPU_CHOICES, {}):
            assert_on_ipu(root, trainer(root, **choice))
        assert_on_ipu(root, train(root, accelerator="ipu"))
        assert_exports(root)
        step_sync = trainer(root, accelerator="cpu", devices=2, strategy="ddp_step_sync").strategy
        assert type(step_sync) is import_module(f"{root}.strategies").StepSyncDDPStrategy
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "pytorch-lightning-ipu")
        reload(sys.modules[ROOTS[0]])
    assert_on_ipu(ROOTS[0], trainer(ROOTS[0], accelerator="ipu"))


@scenario()
def our_modules_first():
    for root in reversed(ROOTS):
        import_module(f"{root}.strategies.ipu")
        assert import_module(f"{root}.strategies").ddp_step_sync.__name__ == f"{root}.strategies.ddp_step_sync"
        assert_exports(root)
    assert "poptorch" not in sys.modules

    no_sdk, no_ipus = None, types.SimpleNamespace(ipuHardwareIsAvailable=lambda *_: False)
    for root in ROOTS:
        misconfiguration = import_module(f"{root}.utilities.exceptions").MisconfigurationException
        for sys.modules["poptorch"] in (no_sdk, no_ipus):
            with pytest.raises(misconfiguration, match="No IPU is available.*Poplar SDK.*POPTORCH_EMULATOR=1"):
                trainer(root, accelerator="ipu")
            assert type(trainer(root).accelerator).__name__ != "IPUAccelerator"
    sys.modules["poptorch"] = mock.Mock(**{"ipuHardwareIsAvailable.side_effect": OSError("no driver")})
    assert type(trainer(ROOTS[0]).accelerator).__name__ != "IPUAccelerator"
    del sys.modules["poptorch"]

    import_module("poptorch_emulator").install()
    for root in ROOTS:
        plugin = import_module(f"{root}.plugins").IPUPrecision("16-true")
        assert_on_ipu(root, trainer(root, plugins=iter([plugin])))
    child = subprocess.check_output([sys.executable, "-c", "import poptorch; print(poptorch.__name__)"], text=True)
    assert child.startswith("poptorch_emulator")


def start_hook():
    os.environ.pop("LIGHTNING_IPU_DISABLE", None)
    import_module("lightning_ipu").install()


@scenario(LIGHTNING_IPU_DISABLE=1, POPTORCH_EMULATOR=1)
def turned_off_and_started_late():
    for root in ROOTS:
        import_module(f"{root}.cli")
        with pytest.raises(ValueError, match="invalid accelerator name"):
            trainer(root, accelerator="ipu")
        assert not hasattr(import_module(f"{root}.strategies"), "IPUStrategy")
    start_hook()
    for root in ROOTS:
        assert_cli_works(root)


def assert_only_the_ipu_is_refused(root, lacking):
    misconfiguration = import_module(f"{root}.utilities.exceptions").MisconfigurationException
    for choice in IPU_CHOICES:
        with pytest.raises(misconfiguration, match=f"does not work with {root} .*{lacking}.*Install a") as raised:
            trainer(root, **choice)
        assert str(raised.value).count("does not work") == 1
    train(root, accelerator="cpu")


def assert_auto_avoids_the_ipu(root):
    with pytest.warns(UserWarning, match="found IPUs, but leaves them unused"):
        assert type(trainer(root).accelerator).__name__ != "IPUAccelerator"


@scenario(LIGHTNING_IPU_DISABLE=1, POPTORCH_EMULATOR=1)
def lightning_has_moved_on():
    first, second = ROOTS
    for root in ROOTS:
        import_module(f"{root}.cli")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(f"{first}.utilities.combined_loader.CombinedLoader")
        patch.delattr(f"{second}.trainer.connectors.accelerator_connector._AcceleratorConnector")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            start_hook()
        assert not caught

        # One of our modules fails to import.
        assert_only_the_ipu_is_refused(first, "CombinedLoader")
        assert_auto_avoids_the_ipu(first)
        with pytest.raises(ImportError, match=f"does not work with {first} .*CombinedLoader"):
            from pytorch_lightning.strategies import IPUStrategy  # noqa: F401

        # There is no connector to patch.
        assert_only_the_ipu_is_refused(second, "_AcceleratorConnector")
        assert not import_module(f"{second}.accelerators").AcceleratorRegistry["ipu"]["accelerator"].is_available()

    # Our modules import, but a name that they use later has gone.
    del import_module(f"{first}.overrides.distributed")._IndexBatchSamplerWrapper
    assert_only_the_ipu_is_refused(first, "_IndexBatchSamplerWrapper")
    assert_auto_avoids_the_ipu(first)


if __name__ == "__main__":
    assert not {"poptorch", "lightning", "pytorch_lightning"} & sys.modules.keys()
    # On Python 3.8, this check ignores the markers of jsonargparse's requirements, and so turns LightningCLI off.
    RequirementCache._check_extras_available = lambda *_: True
    globals()[sys.argv[1]]()
    print(sys.argv[1], "passed")

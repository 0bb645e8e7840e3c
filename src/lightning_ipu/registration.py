"""Does at import time what edits to Lightning's ``__init__`` files do upstream.

Our modules take longer to import than Lightning may be delayed, so each is loaded when its name is first used.
"""

from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, Dict

from .compatibility import require_support
from .connector_patch import IPU_NAMES, patch_connector

_STRATEGY = "strategies.ipu"
_DDP = "strategies.ddp_step_sync"
_PRECISION = "plugins.precision.ipu"
_ACCELERATOR = "accelerators.ipu"
#: For each of Lightning's packages, the classes that it gains and their modules.
EXPORTS = {
    "accelerators": {"IPUAccelerator": _ACCELERATOR},
    "plugins": {"IPUPrecision": _PRECISION, "IPUPrecisionPlugin": _PRECISION},
    "plugins.precision": {"IPUPrecision": _PRECISION, "IPUPrecisionPlugin": _PRECISION},
    "strategies": {"IPUStrategy": _STRATEGY, "StepSyncDDPStrategy": _DDP},
}


def register(root: str) -> None:
    """Adds our classes and their short names to the Lightning package named ``root``."""
    accelerators = import_module(f"{root}.accelerators").AcceleratorRegistry
    strategies = import_module(f"{root}.strategies").StrategyRegistry
    if "ddp_step_sync" in strategies:  # Lightning was reloaded
        return
    for package, classes in EXPORTS.items():
        _export_lazily(root, package, classes)
    strategies.register("ddp_step_sync", partial(_ddp_strategy, root), "StepSyncDDPStrategy")
    for name in IPU_NAMES:
        strategies.register(name, partial(_ipu_strategy, root), "IPUStrategy", override=True)
    _explain_in_fabric(root)
    try:
        patch_connector(root)
        import_module(f"{root}.{_ACCELERATOR}").IPUAccelerator.register_accelerators(accelerators)
    except Exception:  # only those who ask for an IPU hear of it
        accelerators.register("ipu", _RefusingAccelerator(root), "IPUAccelerator", override=True)


def load_everything(root: str) -> None:
    """``LightningCLI`` finds a class by its short name only among the subclasses that exist."""
    for module in (_PRECISION, _STRATEGY, _DDP):
        with suppress(Exception):  # it comes up again for whoever uses the module
            import_module(f"{root}.{module}")


def _ddp_strategy(root: str) -> Any:
    return import_module(f"{root}.{_DDP}").StepSyncDDPStrategy()


def _ipu_strategy(root: str) -> Any:
    require_support(root)
    return import_module(f"{root}.{_STRATEGY}").IPUStrategy()


class _RefusingAccelerator:
    """Without the connector's patch, the real one would get a CPU strategy and train on the CPU unnoticed."""

    def __init__(self, root: str) -> None:
        self._root = root

    def __call__(self) -> None:
        require_support(self._root)

    def is_available(self) -> bool:
        return False


def _explain_in_fabric(root: str) -> None:
    package = {"pytorch_lightning": "lightning_fabric", "lightning.pytorch": "lightning.fabric"}[root]
    registry = import_module(f"{package}.accelerators").ACCELERATOR_REGISTRY
    registry.register("ipu", _NotForFabric(), "Only the Trainer supports IPUs", override=True)


class _NotForFabric:
    def __call__(self) -> None:
        raise ValueError(
            "`Fabric(accelerator='ipu')` is not supported: only the Trainer runs on IPUs, since each step is compiled"
            " as a whole. Move the loop's body into a LightningModule, and use `Trainer(accelerator='ipu')`."
        )

    def is_available(self) -> bool:
        return False


def _export_lazily(root: str, package_name: str, classes: Dict[str, str]) -> None:
    package = import_module(f"{root}.{package_name}")
    earlier = vars(package).get("__getattr__")

    def module_getattr(name: str) -> Any:
        if name in classes:
            return getattr(import_module(f"{root}.{classes[name]}"), name)
        if f"{package_name}.{name}" in classes.values():
            return import_module(f"{root}.{package_name}.{name}")
        if earlier is None:
            raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")
        return earlier(name)

    vars(package)["__getattr__"] = module_getattr

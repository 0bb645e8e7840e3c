"""Does at import time what edits to Lightning's ``__init__`` files and its accelerator connector do upstream.

Our modules take longer to import than Lightning may be delayed, so each is loaded when its name is first used.
"""

import functools
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Callable, Dict, Iterable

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
_IPU_STRATEGY_NAMES = ("ipu", "ipu_strategy")
_CHOICES = {"accelerator": "auto", "strategy": "auto", "devices": "auto", "precision": None, "plugins": None}


def register(root: str) -> None:
    """Adds our classes to the Lightning package named ``root``."""
    for package, classes in EXPORTS.items():
        _export_lazily(root, package, classes)
    import_module(f"{root}.{_ACCELERATOR}").IPUAccelerator.register_accelerators(
        import_module(f"{root}.accelerators").AcceleratorRegistry
    )
    strategies = import_module(f"{root}.strategies")
    for name, class_name in (
        *((name, "IPUStrategy") for name in _IPU_STRATEGY_NAMES),
        ("ddp_step_sync", "StepSyncDDPStrategy"),
    ):
        strategies.StrategyRegistry.register(name, _factory(strategies, class_name), class_name, override=True)
    connector = import_module(f"{root}.trainer.connectors.accelerator_connector")._AcceleratorConnector
    connector.__init__ = _choosing_ipu(root, connector.__init__)


def load_everything(root: str) -> None:
    """``LightningCLI`` finds a class by its short name only among the subclasses that exist."""
    for module in (_PRECISION, _STRATEGY, _DDP):
        import_module(f"{root}.{module}")


def _factory(package: Any, class_name: str) -> Callable[..., Any]:
    return lambda **kwargs: getattr(package, class_name)(**kwargs)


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


def _may_want_ipu(root: str, choices: Dict[str, Any]) -> bool:
    """Spares every other Trainer the import of our modules, and whatever may be wrong with them."""
    plugins = choices["plugins"] if isinstance(choices["plugins"], Iterable) else [choices["plugins"]]
    for choice in (choices["accelerator"], choices["strategy"], *plugins):
        if isinstance(choice, str) and choice.lower() in _IPU_STRATEGY_NAMES:
            return True
        if any(
            base.__module__ in (f"{root}.{m}" for m in (_STRATEGY, _PRECISION, _ACCELERATOR))
            for base in type(choice).__mro__
        ):
            return True
    if choices["accelerator"] != "auto" or choices["strategy"] != "auto":
        return False
    return "poptorch" in sys.modules or find_spec("poptorch") is not None


def _choosing_ipu(root: str, stock_init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        choices = {name: kwargs.get(name, default) for name, default in _CHOICES.items()}
        if not args and _may_want_ipu(root, choices):
            connector = import_module(f"{root}._ipu.connector")
            if connector.wants_ipu(choices["accelerator"], choices["strategy"], choices["plugins"]):
                kwargs.update(connector.ipu_arguments(**choices))
        stock_init(self, *args, **kwargs)

    return init

"""The one class-level patch: the accelerator connector's arguments, for a Trainer that asks for IPUs or finds them."""

import functools
import inspect
import warnings
from importlib import import_module
from types import ModuleType
from typing import Any, Dict, Iterable, Iterator, Optional

from .compatibility import CHOICES, connector_class, require_support

IPU_NAMES = ("ipu", "ipu_strategy")
_IPU_MODULES = ("accelerators.ipu", "plugins.precision.ipu", "strategies.ipu")


def patch_connector(root: str) -> None:
    connector = connector_class(root)
    stock_init = connector.__init__
    signature = inspect.signature(stock_init)

    @functools.wraps(stock_init)
    def init(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        if isinstance(call.arguments["plugins"], Iterator):  # looking at it would use it up
            call.arguments["plugins"] = list(call.arguments["plugins"])
        choices = {name: call.arguments[name] for name in CHOICES}
        ours = _ipu_connector(root, choices)
        if ours is not None:
            call.arguments.update(ours.ipu_arguments(**choices))
        stock_init(*call.args, **call.kwargs)
        if ours is not None:  # only now are the processes known
            ours.explain_gpu_arguments(call.arguments["strategy"], choices["strategy"], choices["devices"])

    connector.__init__ = init


def _ipu_connector(root: str, choices: Dict[str, Any]) -> Optional[ModuleType]:
    """Our side of the connector, or ``None`` if this Trainer is not for IPUs."""
    if _names_ipu(root, choices):
        require_support(root)
    elif not (choices["accelerator"] == choices["strategy"] == "auto" and _finds_usable_ipu(root)):
        return None
    connector = import_module(f"{root}._ipu.trainer.connector")
    if not connector.wants_ipu(choices["accelerator"], choices["strategy"], choices["plugins"]):
        return None
    return connector


def _names_ipu(root: str, choices: Dict[str, Any]) -> bool:
    """Imports nothing, which spares every other Trainer our modules and whatever may be wrong with them."""
    plugins = choices["plugins"] if isinstance(choices["plugins"], Iterable) else [choices["plugins"]]
    ours = {f"{root}.{module}" for module in _IPU_MODULES}
    return any(
        choice.lower() in IPU_NAMES
        if isinstance(choice, str)
        else any(base.__module__ in ours for base in type(choice).__mro__)
        for choice in (choices["accelerator"], choices["strategy"], *plugins)
    )


def _finds_usable_ipu(root: str) -> bool:
    """This Trainer did not ask for IPUs, so nothing that is wrong with them may stop it."""
    try:
        if not import_module("poptorch").ipuHardwareIsAvailable():
            return False
    except Exception:
        return False
    try:
        require_support(root)
    except Exception as error:
        warnings.warn(f"`accelerator='auto'` found IPUs, but leaves them unused. {error}", stacklevel=2)
        return False
    return True

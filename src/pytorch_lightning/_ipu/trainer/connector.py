"""Turns the Trainer's arguments into an accelerator, a strategy and a precision plugin that belong together."""

from typing import Any, Dict, Iterable

from ...accelerators.ipu import IPUAccelerator, wants_all_ipus
from ...plugins.precision.ipu import IPUPrecision
from ...plugins.precision.precision import Precision
from ...strategies.ipu import IPUStrategy
from ...utilities.exceptions import MisconfigurationException
from ..base.imports import NO_DEVICE_REMEDIES, import_poptorch
from . import internals


class _OfflineIPUAccelerator(IPUAccelerator):
    """Compiling ahead of time needs the SDK, but no IPU."""

    @staticmethod
    def is_available() -> bool:
        return True


def _is_ipu_strategy(strategy: Any) -> bool:
    return isinstance(strategy, IPUStrategy) or (isinstance(strategy, str) and strategy.lower() in IPUStrategy.names)


def wants_ipu(accelerator: Any, strategy: Any, plugins: Any) -> bool:
    if _is_ipu_strategy(strategy) or accelerator == "ipu" or isinstance(accelerator, IPUAccelerator):
        return True
    if any(isinstance(plugin, IPUPrecision) for plugin in _as_list(plugins)):
        return True
    return accelerator == "auto" and strategy == "auto" and IPUAccelerator.is_available()


def _as_list(plugins: Any) -> list:
    return list(plugins) if isinstance(plugins, Iterable) else [plugins] * (plugins is not None)


def ipu_arguments(accelerator: Any, strategy: Any, devices: Any, precision: Any, plugins: Any) -> Dict[str, Any]:
    """The connector's arguments of these names, for a Trainer that :func:`wants_ipu`."""
    internals.require_names()
    if not isinstance(strategy, IPUStrategy):
        if strategy != "auto" and not _is_ipu_strategy(strategy):
            raise ValueError(
                f"`strategy={strategy!r}` cannot run on IPUs. Leave `strategy` out, or pass an `IPUStrategy`; `devices`"
                " sets its replicas."
            )
        strategy = IPUStrategy()
    if accelerator not in ("auto", "ipu") and not isinstance(accelerator, IPUAccelerator):
        raise ValueError(f"`IPUStrategy` and `IPUPrecision` need `accelerator='ipu'`, not {accelerator!r}.")

    plugins = _as_list(plugins)
    given = [internals.own_precision_plugin(strategy), *(each for each in plugins if isinstance(each, Precision))]
    plugin = next(filter(None, given), None)
    if plugin is None:
        plugins.append(IPUPrecision(precision or "32-true"))
    elif precision is not None and IPUPrecision(precision).precision != plugin.precision:
        raise ValueError(f"Received both `precision={precision!r}` and a plugin for {plugin.precision!r}. Choose one.")

    poptorch = import_poptorch()
    if internals.brings_accelerator(strategy):
        accelerator = "auto"
    elif not isinstance(accelerator, IPUAccelerator):
        accelerator = _OfflineIPUAccelerator() if strategy.compile_only else "ipu"
    if not (strategy.compile_only or poptorch.ipuHardwareIsAvailable()):
        raise MisconfigurationException(f"No IPU is available: PopTorch finds none. {NO_DEVICE_REMEDIES}")
    if strategy.parallel_devices:  # the connector would take them for `torch.device`s
        if devices == "auto":
            devices = -1 if wants_all_ipus(strategy.devices_flag) else len(strategy.parallel_devices)
        strategy.parallel_devices = None
    strategy.devices_flag = devices
    return {"accelerator": accelerator, "strategy": strategy, "devices": devices, "precision": None, "plugins": plugins}

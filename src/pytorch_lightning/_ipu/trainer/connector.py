"""Turns the Trainer's arguments into an accelerator, a strategy and a precision plugin that belong together."""

import re
from typing import Any, Dict, Iterable

from ...accelerators.ipu import IPUAccelerator, lists_devices, wants_all_ipus
from ...plugins.precision.ipu import IPUPrecision
from ...plugins.precision.precision import Precision
from ...strategies.ddp import DDPStrategy
from ...strategies.ddp_step_sync import StepSyncDDPStrategy, arguments_that_need_the_wrapper, common_arguments
from ...strategies.ipu import IPUStrategy
from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_info
from ..base.imports import NO_DEVICE_REMEDIES, import_poptorch
from . import internals

_DDP_NAME = re.compile(r"ddp(_spawn|_fork|_notebook)?(_find_unused_parameters_(true|false))?|ddp_step_sync")


class _OfflineIPUAccelerator(IPUAccelerator):
    """The accelerator for compiling ahead of time, which needs the SDK but no IPU."""

    @staticmethod
    def is_available() -> bool:
        return True


def _is_ipu_strategy(strategy: Any) -> bool:
    return isinstance(strategy, IPUStrategy) or (isinstance(strategy, str) and strategy.lower() in IPUStrategy.names)


def _is_ddp(strategy: Any) -> bool:
    """Tells whether ``strategy`` is a DDP strategy that replicas can stand in for.

    A subclass is not, since its own methods would never run.
    """
    if isinstance(strategy, str):
        return _DDP_NAME.fullmatch(strategy.lower()) is not None
    return type(strategy) in (DDPStrategy, StepSyncDDPStrategy)


def _describe(strategy: Any) -> str:
    return f"`strategy={strategy!r}`" if isinstance(strategy, str) else f"`{type(strategy).__name__}`"


def _as_ipu_strategy(strategy: Any) -> IPUStrategy:
    """Returns the ``IPUStrategy`` for the Trainer's ``strategy`` argument, or raises a ``ValueError``.

    DDP is accepted too, since replicas make the same updates as its processes.
    """
    if isinstance(strategy, IPUStrategy):
        return strategy
    remedy = "Leave `strategy` out, or pass an `IPUStrategy`; `devices` sets its replicas."
    if not (strategy == "auto" or _is_ipu_strategy(strategy) or _is_ddp(strategy)):
        raise ValueError(f"{_describe(strategy)} cannot run on IPUs. {remedy}")
    if isinstance(strategy, str):
        return IPUStrategy()
    arguments, refused = common_arguments(strategy), arguments_that_need_the_wrapper(strategy)
    if "accelerator" in arguments and not isinstance(arguments["accelerator"], IPUAccelerator):
        refused.append("accelerator")
    if refused:
        raise ValueError(f"{_describe(strategy)} runs as replicas on IPUs, which cannot apply its {refused}. {remedy}")
    return IPUStrategy(**arguments)


def wants_ipu(accelerator: Any, strategy: Any, plugins: Any) -> bool:
    """Tells whether the Trainer's arguments ask for IPUs, or leave the choice open while IPUs are available."""
    if _is_ipu_strategy(strategy) or accelerator == "ipu" or isinstance(accelerator, IPUAccelerator):
        return True
    if any(isinstance(plugin, IPUPrecision) for plugin in _as_list(plugins)):
        return True
    return accelerator == "auto" and strategy == "auto" and IPUAccelerator.is_available()


def _as_list(plugins: Any) -> list:
    if plugins is None:
        return []
    return list(plugins) if isinstance(plugins, Iterable) else [plugins]


def ipu_arguments(accelerator: Any, strategy: Any, devices: Any, precision: Any, plugins: Any) -> Dict[str, Any]:
    """Returns the arguments that Lightning's connector gets in place of these, if :func:`wants_ipu` holds."""
    internals.require_names()
    strategy = _as_ipu_strategy(strategy)
    if lists_devices(devices):
        devices = IPUAccelerator.parse_devices(devices)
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


def explain_gpu_arguments(made: IPUStrategy, strategy: Any, devices: Any) -> None:
    """Tells the user what has become of a ``strategy`` and of ``devices`` that were written for GPUs.

    It refuses them if a launcher has started several processes on a host, and each would get several replicas.
    """
    if _is_ddp(strategy):
        written = f"{_describe(strategy)} with `devices={devices!r}`"
    elif lists_devices(devices):
        written = f"`devices={devices!r}`"
    else:
        return
    replicas = made.replication_factor
    if replicas > 1 and made.world_size > made.num_nodes:
        raise MisconfigurationException(
            f"On GPUs, {written} counts the processes of a host. On IPUs it would give {replicas} replicas to each of"
            f" the {made.world_size} processes that the launcher has started. Start one process on each host, or leave"
            " `strategy` out and set `devices` to the number of replicas in each process."
        )
    if wants_all_ipus(devices):
        use = "as many replicas as fit"
    else:
        use = f"{replicas} replicas" if replicas > 1 else f"{replicas} replica"
    rank_zero_info(f"IPU: {written} runs as {use} in this process, on whichever IPUs are free")

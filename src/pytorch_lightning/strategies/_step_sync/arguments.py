"""Reads back the arguments of a `DDPStrategy`, for the strategies that do its work without its wrapper."""

import inspect
from typing import Any, Dict, List

from torch.nn.parallel import DistributedDataParallel

from ..ddp import DDPStrategy

# These arguments of `DistributedDataParallel` leave the averaged gradients as they are.
_HARMLESS = {"broadcast_buffers", "bucket_cap_mb", "find_unused_parameters", "gradient_as_bucket_view", "static_graph"}


def arguments_that_need_the_wrapper(strategy: DDPStrategy) -> List[str]:
    """Returns the names of the strategy's arguments that only `DistributedDataParallel` can apply."""
    arguments = {
        "ddp_comm_state": strategy._ddp_comm_state,
        "ddp_comm_hook": strategy._ddp_comm_hook,
        "ddp_comm_wrapper": strategy._ddp_comm_wrapper,
        "model_averaging_period": strategy._model_averaging_period,
        **strategy._ddp_kwargs,
    }
    # LightningCLI spells out the wrapper's defaults.
    defaults = {name: each.default for name, each in inspect.signature(DistributedDataParallel).parameters.items()}
    return [name for name, value in arguments.items() if value != defaults.get(name) and name not in _HARMLESS]


def common_arguments(strategy: DDPStrategy) -> Dict[str, Any]:
    """Returns those of the strategy's arguments that any strategy of several processes takes."""
    arguments = {
        "accelerator": strategy.accelerator,
        "parallel_devices": strategy.parallel_devices,
        "cluster_environment": strategy.cluster_environment,
        "checkpoint_io": strategy._checkpoint_io,
        "precision_plugin": strategy._precision_plugin,
        "timeout": strategy._timeout,
    }
    return {name: value for name, value in arguments.items() if value is not None}

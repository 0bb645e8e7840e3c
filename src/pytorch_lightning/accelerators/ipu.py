from collections.abc import MutableSequence
from typing import Any, Dict, List, Union

import torch
from typing_extensions import override

from .._ipu.base.imports import import_poptorch, largest_ipu_group, why_no_poptorch
from .accelerator import Accelerator

_MOST_REPLICAS = 4096
#: What ``devices=-1`` means where PopTorch finds no IPU.
_ASSUMED_IPUS = 64


def wants_all_ipus(devices: Any) -> bool:
    """Tells whether ``devices`` is -1, as a number or as text."""
    return (devices.strip() if isinstance(devices, str) else devices) in (-1, "-1")


def lists_devices(devices: Any) -> bool:
    """Tells whether ``devices`` names indices, such as ``[0, 1]`` or ``"0,1"``, as it does for GPUs."""
    return "," in devices if isinstance(devices, str) else isinstance(devices, (MutableSequence, tuple))


def _count_indices(devices: Any) -> int:
    """Returns how many indices ``devices`` lists, and raises an error unless they are valid and distinct."""
    if isinstance(devices, str):
        words = [word.strip() for word in devices.split(",") if word.strip()]
        indices = [int(word) if word.isdecimal() else word for word in words]
    else:
        indices = list(devices)
    are_indices = all(type(index) is int and index >= 0 for index in indices)
    if not indices or not are_indices or len(set(indices)) < len(indices):
        raise ValueError(
            f"`devices={devices!r}` is not valid for IPUs: it is the number of replicas, such as `devices=2`, or a list"
            " with another index for each, such as `devices=[0, 1]`."
        )
    return len(indices)


class IPUAccelerator(Accelerator):
    """Accelerator for Graphcore IPUs. ``devices`` is the number of replicas, or a list with an index for each.

    .. warning:: This is an experimental feature.
    """

    @override
    def setup_device(self, device: torch.device) -> None:
        """Does nothing, since PopTorch attaches to the IPUs when a step has been compiled."""

    @override
    def get_device_stats(self, device: Union[torch.device, str, int]) -> Dict[str, Any]:
        """Returns an empty dictionary, since PopTorch reports no statistics."""
        return {}

    @override
    def teardown(self) -> None:
        """Does nothing. The strategy frees the IPUs, since its executors hold them."""

    @staticmethod
    @override
    def parse_devices(devices: Any) -> int:
        """Returns the number of replicas that the Trainer's ``devices`` asks for."""
        if wants_all_ipus(devices):
            return largest_ipu_group() or _ASSUMED_IPUS
        if lists_devices(devices):
            devices = _count_indices(devices)
        elif isinstance(devices, str) and devices.strip().isdecimal():
            devices = int(devices)
        if type(devices) is not int or devices < 1:
            raise ValueError(
                f"`devices={devices!r}` is not valid for IPUs: it is the number of replicas, such as `devices=4`. To"
                " pick certain IPUs, use `poptorch.Options().useIpuId`."
            )
        if devices > _MOST_REPLICAS:
            raise ValueError(
                f"`devices={devices}` is more than the limit of {_MOST_REPLICAS} replicas. Use `devices=-1` for as many"
                " as fit."
            )
        return devices

    @staticmethod
    @override
    def get_parallel_devices(devices: int) -> List[int]:
        return list(range(devices))

    @staticmethod
    @override
    def auto_device_count() -> int:
        """Returns one, since a single replica makes the same updates as the CPU."""
        return 1

    @staticmethod
    @override
    def is_available() -> bool:
        return why_no_poptorch() is None and bool(import_poptorch().ipuHardwareIsAvailable())

    @staticmethod
    def name() -> str:
        return "ipu"

    @classmethod
    @override
    def register_accelerators(cls, accelerator_registry: Any) -> None:
        accelerator_registry.register(cls.name(), cls, description=cls.__name__, override=True)

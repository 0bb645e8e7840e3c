"""How many replicas ``Trainer(devices=...)`` means, and the start-up line that says so."""

from typing import Any, List, Optional, Union

from ...accelerators.ipu import IPUAccelerator, wants_all_ipus
from ...utilities.rank_zero import rank_zero_info
from ..base.imports import largest_ipu_group
from ..base.options import GivenOptions
from ..base.placement import Blocks


def count(
    devices: Any, parallel_devices: Optional[List[Any]], blocks: Blocks, ipus_per_replica: Union[int, str]
) -> int:
    """Returns the number of replicas. If ``devices`` asks for all IPUs, that is as many as fit on them."""
    if not wants_all_ipus(devices):
        return len(parallel_devices or [0])
    undeclared = ipus_per_replica - 1 if isinstance(ipus_per_replica, int) else 0
    last_ipu = max((ipu for ipu in blocks if ipu is not None), default=undeclared)
    reserved_for_each = 1 << last_ipu.bit_length()  # IPUs come in powers of two
    return max(IPUAccelerator.parse_devices(devices) // reserved_for_each, 1)


def announce(devices: Any, parallel_devices: Optional[List[Any]], given: GivenOptions) -> None:
    """Prints whether IPUs are available and how many replicas are used, ahead of Lightning's lines on GPUs and TPUs."""
    ipus, options = largest_ipu_group(), given.training or given.inference
    replicas = len(parallel_devices or [0]) if options is None else options.replication_factor
    if options is None and wants_all_ipus(devices):
        use = f"as many replicas as fit on {replicas} IPUs"
    else:
        use = f"{replicas} replicas" if replicas > 1 else f"{replicas} replica"
    rank_zero_info(f"IPU available: {ipus > 0}, using: {use}")
    if options is None and devices == "auto" and ipus > 1:
        rank_zero_info(f"IPU: to use more of the {ipus} IPUs, set `devices` to a number of replicas, or to -1 for all")

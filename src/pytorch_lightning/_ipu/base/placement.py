"""Which IPUs a model's blocks use, and whether the options and the machine can run that."""

import re
from typing import Any, List, Optional

from torch import nn

from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_warn
from .imports import import_poptorch, largest_ipu_group
from .options import Geometry
from .private import forward_pre_hooks, listed_blocks

_PIPELINED, _PHASED = 0, 2
# The one public trace of a `BeginBlock` is what its hook prints.
_BLOCK_HOOK = re.compile(r"BeginBlock\(user_id=.*, ipu_id=(\d+|None)\)")

Blocks = List[Optional[int]]  #: each block's IPU in order, or ``None`` where only the options tell


def ipus_of_hook(hook: Any) -> Blocks:
    """Returns a list with the IPU of a ``BeginBlock``'s hook, and an empty list for any other hook."""
    match = _BLOCK_HOOK.fullmatch(repr(hook))
    return [] if match is None else [None if match[1] == "None" else int(match[1])]


def declared_blocks(root: nn.Module) -> Blocks:
    """Returns the IPUs of the model's ``BeginBlock`` hooks.

    That is a guess before tracing: modules need not run in the order of their definition.
    """
    return [ipu for each in root.modules() for hook in forward_pre_hooks(each).values() for ipu in ipus_of_hook(hook)]


def _known(blocks: Blocks) -> List[int]:
    """Returns IPU 0, on which PopTorch starts, followed by the blocks' IPUs if all of those are known."""
    return [0] if None in blocks else [0, *(ipu for ipu in blocks if ipu is not None)]


def count_stages(blocks: Blocks) -> int:
    """Returns the number of pipeline stages. Consecutive blocks on one IPU make one stage."""
    ipus = _known(blocks)
    return 1 + sum(before != after for before, after in zip(ipus, ipus[1:]))


def revisits_an_ipu(blocks: Blocks) -> bool:
    """Tells whether the blocks ever go back to an IPU with a lower number."""
    return _known(blocks) != sorted(_known(blocks))


def _execution_mode(options: Any) -> int:
    probe = options.clone()
    probe.outputMode(import_poptorch().OutputMode.All)  # `toDict` insists on one
    return probe.toDict()["execution_mode"]


def is_pipelined(options: Any) -> bool:
    return _execution_mode(options) == _PIPELINED


def lists_stages(options: Any) -> bool:
    """Tells whether the execution strategy names its blocks, so that no other can take its place."""
    return bool(listed_blocks(options))


def is_known_and_resident(blocks: Blocks, options: Any) -> bool:
    """Tells whether the blocks name their IPUs, and no phased execution swaps the weights in and out."""
    return None not in blocks and _execution_mode(options) != _PHASED


def check_pipeline(blocks: Blocks, options: Any, training: bool) -> None:
    """Refuses a pipeline that the micro-batches of one update, or of one inference call, cannot fill."""
    stages, geometry = count_stages(blocks), Geometry.of(options)
    if stages == 1 or not is_pipelined(options):
        return
    if training and geometry.accumulation < 2 * stages - 1:
        raise MisconfigurationException(
            f"A pipeline of {stages} stages needs at least {2 * stages - 1} accumulation steps to fill, forwards and"
            f" backwards, but there are {geometry.accumulation}. Set"
            f" `Trainer(accumulate_grad_batches={2 * stages - 1})` or more."
        )
    if not training and geometry.device_iterations < stages:
        raise MisconfigurationException(
            f"A pipeline of {stages} stages needs at least {stages} device iterations to fill, but `inference_opts` has"
            f" {geometry.device_iterations}. Set `deviceIterations({stages})` or more, or leave `inference_opts` out."
        )


def check_ipus(blocks: Blocks, options: Any, needs_hardware: bool) -> None:
    """Refuses a number of IPUs that cannot be reserved, or with ``needs_hardware``, that this machine lacks."""
    per_replica, replicas = max(_known(blocks)) + 1, options.replication_factor
    used = per_replica * replicas
    reserved = 1 << (used - 1).bit_length()
    need = f"{replicas} replicas of {per_replica} IPUs each need {used} IPUs"
    if options.exists("use_model") and options.use_model:
        return
    if reserved % replicas:
        lower = 1 << replicas.bit_length() - 1
        raise MisconfigurationException(
            f"IPUs are reserved in powers of two, and {replicas} replicas cannot share {reserved}. Use"
            f" `devices={lower}` or `devices={2 * lower}`. With `devices=1`, {replicas} times the"
            " `accumulate_grad_batches` gives the same updates."
        )
    if reserved != used and not options.auto_round_num_ipus:
        raise MisconfigurationException(
            f"{need}, and IPUs are reserved in powers of two. Use {reserved // 2} or {reserved}, or set"
            " `autoRoundNumIPUs(True)` in the options."
        )
    if reserved != used and not needs_hardware:
        rank_zero_warn(
            f"{need}. PopTorch compiles ahead of time for exactly so many, but a run reserves {reserved}, and so will"
            f" not find these programs in the cache. Spread the model over {reserved // replicas} IPUs."
        )
    if needs_hardware and not import_poptorch().ipuHardwareIsAvailable(reserved):
        most = largest_ipu_group() or 1
        remedy = (
            f"Use at most {most // per_replica} replicas" if most >= per_replica else "Use fewer IPUs for the model"
        )
        raise MisconfigurationException(f"{need}, but this machine offers {most}. {remedy}.")

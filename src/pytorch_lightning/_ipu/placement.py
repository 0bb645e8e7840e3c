"""Which IPUs a model's blocks use, and whether the options and the machine can run that."""

import re
from contextlib import ExitStack, contextmanager
from typing import Any, Hashable, Iterator, List, Optional

from torch import nn

from ..utilities.exceptions import MisconfigurationException
from .imports import import_poptorch, largest_ipu_group
from .lowering.stages import Sharing, Stages
from .options import Geometry
from .patching import replaced

_PIPELINED = 0
# The one public trace of a `BeginBlock` is what its hook prints.
_BLOCK_HOOK = re.compile(r"BeginBlock\(user_id=.*, ipu_id=(\d+|None)\)")

Blocks = List[Optional[int]]  #: each block's IPU in order, or ``None`` where only the options tell


def _own_blocks(module: nn.Module) -> Blocks:
    matches = [_BLOCK_HOOK.fullmatch(repr(hook)) for hook in module._forward_pre_hooks.values()]
    return [None if match[1] == "None" else int(match[1]) for match in matches if match]


def declared_blocks(root: nn.Module) -> Blocks:
    """A guess before tracing: modules need not run in the order of their definition."""
    return [ipu for module in root.modules() for ipu in _own_blocks(module)]


@contextmanager
def following_blocks(root: nn.Module) -> Iterator[Blocks]:
    """Lists the blocks as they begin, and keeps each one open until the next: the loss is marked after the last."""
    block, blocks = import_poptorch().Block, []
    start = block.start

    def noting_start(user_id: Optional[str] = None, ipu_id: Optional[int] = None) -> None:
        blocks.append(ipu_id)
        start(user_id, ipu_id)

    with ExitStack() as stack:
        stack.enter_context(replaced(block, "start", staticmethod(noting_start)))
        stack.enter_context(replaced(block, "__exit__", lambda *_: None))
        for module in filter(_own_blocks, root.modules()):
            stack.enter_context(module.register_forward_pre_hook(lambda each, _: blocks.extend(_own_blocks(each))))
        yield blocks


def stages_for(blocks: Blocks, sharing: Optional[Sharing]) -> Stages:
    """Follows ``blocks`` as they grow. Without ``sharing`` there is no pipeline, and a weight may be used anywhere."""

    def place() -> Hashable:
        if sharing is None or not blocks:
            return 0
        return f"block {len(blocks)}" if blocks[-1] is None else blocks[-1]

    return Stages(sharing or Sharing(), place, lambda ipu: import_poptorch().Block.start(ipu_id=ipu))


def _known(blocks: Blocks) -> List[int]:
    """PopTorch starts on IPU 0, before any block."""
    return [0] if None in blocks else [0, *(ipu for ipu in blocks if ipu is not None)]


def count_stages(blocks: Blocks) -> int:
    ipus = _known(blocks)
    return 1 + sum(before != after for before, after in zip(ipus, ipus[1:]))


def revisits_an_ipu(blocks: Blocks) -> bool:
    return _known(blocks) != sorted(_known(blocks))


def is_pipelined(options: Any) -> bool:
    probe = options.clone()
    probe.outputMode(import_poptorch().OutputMode.All)  # `toDict` insists on one
    return probe.toDict()["execution_mode"] == _PIPELINED


def check_pipeline(blocks: Blocks, options: Any, training: bool) -> None:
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
    per_replica, replicas = max(_known(blocks)) + 1, options.replication_factor
    used = per_replica * replicas
    reserved = 1 << (used - 1).bit_length()
    need = f"{replicas} replicas of {per_replica} IPUs each need {used} IPUs"
    if options.exists("use_model") and options.use_model:
        return
    if reserved != used and not options.auto_round_num_ipus:
        raise MisconfigurationException(
            f"{need}, and IPUs are reserved in powers of two. Use {reserved // 2} or {reserved}, or set"
            " `autoRoundNumIPUs(True)` in the options."
        )
    if needs_hardware and not import_poptorch().ipuHardwareIsAvailable(reserved):
        most = largest_ipu_group() or 1
        remedy = (
            f"Use at most {most // per_replica} replicas" if most >= per_replica else "Use fewer IPUs for the model"
        )
        raise MisconfigurationException(f"{need}, but this machine offers {most}. {remedy}.")

"""Chooses how a program lies on its IPUs: which they are, what each gets, and whether they form a pipeline."""

import math
from collections import defaultdict
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Set, Tuple, Union

from ..base import placement
from ..base.imports import import_poptorch, largest_ipu_group
from ..base.options import Geometry, locate_optimizer_state, optimizer_location
from ..base.tuning import MOST_IPUS
from ..lowering.flow import Flow, by_flow, terms_of
from ..lowering.layer_groups import Layer, name_of
from ..lowering.serializing import serialize_losses
from ..lowering.stages import Schedule, by_blocks
from ..lowering.terms import Term
from ..update.twin import Recipe
from . import memory
from .code import Code
from .partition import Partition

#: The share of a chip that a bound may fill when we place the model. The rest is for code, exchange and temporaries.
#: Graphcore's own recipes, which are known to fit, have bounds of 42% to 64%.
USABLE = 0.6
#: Logits are serialized if they, their log-softmax and their gradient would take all that is usable.
_MOST_FOR_LOGITS, _FOR_A_CHUNK = USABLE / 3, USABLE / 16
_RECOMPUTE_ALL = 4  # of PopART's enumeration


class Execution(NamedTuple):
    """What a layout changes in the options."""

    kind: Optional[str] = None  #: PopTorch's execution strategy, unless that of the options stays
    recomputes: bool = False  #: a pipeline does so without being asked
    offloads_state: bool = False  #: whether the optimizer's state is kept off the chip
    rounds_ipus: bool = False  #: whether to reserve the next power of two

    def apply(self, options: Any) -> Any:
        """Changes ``options`` in place, and returns them."""
        poptorch = import_poptorch()
        if self.kind is not None:  # an IPU may have several stages, so its number cannot be the stage's
            options.setExecutionStrategy(getattr(poptorch, self.kind)(poptorch.AutoStage.AutoIncrement))
        if self.recomputes and "autoRecomputation" not in options._Popart.options:
            options._Popart.set("autoRecomputation", _RECOMPUTE_ALL)
        if self.offloads_state:
            locate_optimizer_state(options, is_offloaded=True)
        if self.rounds_ipus:
            options.autoRoundNumIPUs(True)
        return options


_PIPELINED, _SHARDED = "PipelinedExecution", "ShardedExecution"


class Layout(NamedTuple):
    """The stages of one program, and the options with which they run."""

    schedule: Schedule
    execution: Execution = Execution()
    remarks: Tuple[str, ...] = ()  #: what the user is told of it


class _Candidate(NamedTuple):
    """A layout that the planner has tried."""

    layout: Layout
    peak: int  #: the bound of its fullest IPU
    layers: List[Layer]


class Planner:
    """Finds the layout of one program: the user's blocks, or else one IPU, or else a placement of our own."""

    def __init__(
        self, code: Code, recipe: Optional[Recipe], options: Any, geometry: Geometry, may_add_iterations: bool
    ) -> None:
        self._code, self._recipe, self._options = code, recipe, options
        self._geometry, self._may_add_iterations = geometry, may_add_iterations
        self._around_chunks: Set[Term] = set()  # the checkpoints of the losses that have been serialized

    def layout(self, ipus: Union[int, str], needs_hardware: bool) -> Layout:
        """Returns the layout. ``ipus`` is the strategy's ``ipus_per_replica``."""
        blocks = [block.ipu for place in {node.place for node in self._code.nodes} for block in place.blocks]
        if blocks:
            return self._as_declared(blocks)
        if ipus == 1 or not placement.is_known_and_resident([], self._options):
            return self._on_one_ipu()
        if isinstance(ipus, int):
            return self._as_placed([ipus], math.inf)
        if (
            self._options.exists("ipu_id") or self._peak(self._on_one_ipu()) <= memory.CHIP
        ):  # an id fixes the device's size
            return self._on_one_ipu()
        available = (largest_ipu_group() if needs_hardware else MOST_IPUS) // self._geometry.replicas
        return self._as_placed([1 << power for power in range(1, available.bit_length())], memory.CHIP)

    def _on_one_ipu(self) -> Layout:
        return Layout(by_blocks(self._code.lowered, is_pipelined=False, may_add_stages=False))

    def _peak(self, layout: Layout) -> int:
        """Returns the lower bound of the bytes on the layout's fullest IPU."""
        options = layout.execution.apply(self._options.clone())
        found = memory.bound(layout.schedule, self._code, self._recipe, options)
        return max(sum(sizes.values()) for sizes in found.values())

    def _obstacle(self, schedule: Schedule) -> Optional[str]:
        """Returns why these stages cannot form a pipeline, as the end of a sentence."""
        stages = placement.count_stages(schedule.ipus)
        if stages == 1:
            return None
        if self._code.is_whole_step:
            return "only PopART's own update can be pipelined"
        buffer = _buffer_of_two_stages(schedule)
        if buffer is not None:
            return f"the step uses `{buffer}` in one stage and changes it in a later one"
        if self._recipe is not None and self._geometry.accumulation < 2 * stages - 1:
            return f"a pipeline needs `accumulate_grad_batches={2 * stages - 1}` or more"
        if self._recipe is None and not self._may_add_iterations and self._geometry.device_iterations < stages:
            return f"a pipeline needs `deviceIterations({stages})` or more in `inference_opts`"
        return None

    # The blocks that the user has declared

    def _as_declared(self, blocks: placement.Blocks) -> Layout:
        """Returns the layout that the user's blocks describe: a pipeline if possible, or else sharded execution.

        A weight that two IPUs use gets a further stage on its own IPU. If that pipeline is too long, a copy of the
        weight is passed on.
        """
        lowered, is_pipelined = self._code.lowered, placement.is_pipelined(self._options)
        if self._code.is_whole_step:
            return self._whole_step_as_declared(blocks)
        if not is_pipelined or None in blocks or placement.lists_stages(self._options):
            return Layout(by_blocks(lowered, is_pipelined, may_add_stages=False))
        following = by_blocks(lowered, is_pipelined, may_add_stages=True)
        obstacle = self._obstacle(following)
        if obstacle is None:
            return Layout(following, Execution(_PIPELINED if placement.revisits_an_ipu(following.ipus) else None))
        passing = by_blocks(lowered, is_pipelined, may_add_stages=False)
        if following.followed and self._obstacle(passing) is None:
            remark = (
                f"`{min(following.followed)}` is used on two IPUs, so the pipeline passes a copy of it on with every"
                f" micro-batch. A last stage on its own IPU takes less memory, but then {obstacle}."
            )
            return Layout(
                passing, Execution(_PIPELINED if placement.revisits_an_ipu(passing.ipus) else None), (remark,)
            )
        recomputes = following.recomputes and any(map(memory.is_checkpoint, terms_of(lowered)))
        return Layout(following, Execution(_SHARDED, recomputes), (_sharded_since(self._obstacle(passing)),))

    def _whole_step_as_declared(self, blocks: placement.Blocks) -> Layout:
        """Places the weights by the user's blocks. The backward pass and the optimizer follow the weights."""
        lowered = self._code.lowered
        if not any(blocks):
            return Layout(by_blocks(lowered, is_pipelined=False, may_add_stages=False))
        terms = terms_of(lowered)
        homes: Dict[str, Any] = {}  # each block tells its IPU, or `WholeStepCache` would have refused it
        for term in terms:
            begun = term.place.blocks if term.place is not None else ()
            for weight in (each for each in term.operands if each.op == "weight"):
                homes.setdefault(weight.args[0], begun[-1].ipu if begun else 0)
        schedule = by_flow(lowered, terms, Flow(terms, homes, is_whole_step=True))
        obstacle = self._obstacle(schedule)
        return Layout(schedule, Execution(_SHARDED, rounds_ipus=True), (_sharded_since(obstacle),) if obstacle else ())

    # Our own placement

    def _as_placed(self, counts: List[int], most_bytes: float) -> Layout:
        """Returns our own placement on one of these numbers of IPUs.

        A pipeline comes first, since it keeps all of its IPUs busy. If the best placement still has more than
        ``most_bytes`` on an IPU, the model stays on one.
        """
        if not counts:
            return self._on_one_ipu()
        for variant in self._code.lowered:
            self._around_chunks |= serialize_losses(variant, _MOST_FOR_LOGITS * memory.CHIP, _FOR_A_CHUNK * memory.CHIP)
        may_pipeline = placement.is_pipelined(self._options)
        pipeline = self._best(counts, True) if may_pipeline and not self._code.is_whole_step else None
        obstacle = None if pipeline is None else self._obstacle(pipeline.layout.schedule)
        chosen = pipeline
        if pipeline is None or obstacle is not None or not _is_roomy(pipeline):
            sharded = self._best(counts, False)
            is_better = sharded is not None and pipeline is not None and pipeline.peak > memory.CHIP >= sharded.peak
            if pipeline is None or obstacle is not None or is_better:
                chosen = sharded
        if chosen is None or chosen.peak > most_bytes:
            return self._on_one_ipu()
        layout = chosen.layout
        remarks = [_table(layout, chosen.layers)]
        if self._around_chunks:
            remarks.append("the projection and its cross entropy are computed a few rows at a time.")
        if chosen is not pipeline and may_pipeline and layout.schedule.ipus:
            reason = obstacle or self._obstacle(layout.schedule) or "a pipeline would take too much memory"
            remarks.append(_sharded_since(reason))
        return layout._replace(remarks=tuple(remarks))

    def _best(self, counts: List[int], is_pipelined: bool) -> Optional[_Candidate]:
        """Returns the first candidate that leaves the margin, or else the first that no later one clearly beats."""
        best = None
        for candidate in self._candidates(counts, is_pipelined):
            if _is_roomy(candidate):
                return candidate
            if best is None or candidate.peak < 0.95 * best.peak or candidate.peak <= memory.CHIP < best.peak:
                best = candidate
        return best

    def _candidates(self, counts: List[int], is_pipelined: bool) -> Iterator[_Candidate]:
        """Yields a layout for each number of IPUs, first with the optimizer's state on the chip and then off it."""
        code, trains = self._code, self._recipe is not None
        terms = terms_of(code.lowered)
        may_offload = trains and "onChip" not in optimizer_location(self._options)
        offloading = (False, True) if may_offload else (False,)
        for ipus in counts:
            partition = Partition(terms, self._around_chunks, self._recipe, code.is_whole_step, at_least=ipus)
            if not partition.layers:
                return
            for offloads in offloading:
                kind = _PIPELINED if is_pipelined else _SHARDED
                execution = Execution(kind, trains and not is_pipelined, offloads, rounds_ipus=True)
                shares = memory.shares_on_chip(execution.apply(self._options.clone()), code.is_whole_step)
                homes = partition.homes(ipus, USABLE * memory.CHIP, is_pipelined, shares)
                schedule = by_flow(code.lowered, terms, Flow(terms, homes, code.is_whole_step), partition.checkpoints)
                layout = Layout(schedule, execution)
                yield _Candidate(layout, self._peak(layout), partition.layers)
            if len(partition.layers) <= ipus:
                return


def _is_roomy(candidate: _Candidate) -> bool:
    return candidate.peak <= USABLE * memory.CHIP


def _buffer_of_two_stages(schedule: Schedule) -> Optional[str]:
    """Returns a buffer that one stage uses and a later stage changes, with another IPU in between.

    In a pipeline, the next micro-batch would use that buffer before this one has changed it.
    """
    stages = schedule.stages
    first_uses: Dict[str, int] = {}
    for number, weight in schedule.uses():
        first_uses.setdefault(weight.args[0], number)
    for number, stage in enumerate(stages):
        for name, _ in (store for term in stage.terms for store in schedule.stores.get(term, ())):
            if any(each.ipu != stage.ipu for each in stages[first_uses.get(name, number) : number]):
                return name
    return None


def _sharded_since(reason: Optional[str]) -> str:
    return f"the IPUs of a replica take turns (sharded execution), since {reason}."


def _table(layout: Layout, layers: List[Layer]) -> str:
    """Returns the remark that lists the modules on each IPU."""
    homes, members = layout.schedule.homes(), defaultdict(list)
    for layer in layers:
        members[homes[layer[0]]].append(name_of(layer))
    stages = [0, *layout.schedule.ipus]
    order = f", in stages on IPUs {', '.join(map(str, stages))}" if layout.execution.kind == _PIPELINED else ""
    state = ", with the optimizer's state off the chip" if layout.execution.offloads_state else ""
    rows = [f"\n  {ipu:>3}  {', '.join(_abridged(names))}" for ipu, names in sorted(members.items())]
    return f"the model is placed as follows{order}{state}.\n  IPU  modules{''.join(rows)}"


def _abridged(names: List[str]) -> List[str]:
    names = list(dict.fromkeys(names))
    return names if len(names) <= 3 else [names[0], "...", names[-1]]

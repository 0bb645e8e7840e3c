"""Orders terms by their blocks, and keeps each weight on one IPU: a pipeline can copy activations but no weights."""

from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any, Dict, Hashable, Iterator, List, NamedTuple, Optional, Set, Tuple

from ...utilities.exceptions import MisconfigurationException
from ..base.errors import refusal
from ..base.imports import import_poptorch
from ..tape.graph import Block
from .lower import Lowered
from .terms import Term


class Stage(NamedTuple):
    """The terms that run together on one IPU, from the start of a block to the next."""

    block: Optional[Block]  #: ``None`` before the first
    terms: List[Term]

    @property
    def ipu(self) -> int:
        return 0 if self.block is None else self.block.ipu or 0


class Store(NamedTuple):
    """Names the weight that gets a term as its new value, and the variant of the step in which it does."""

    name: str
    variant: int


@dataclass
class Schedule:
    """The terms of a program, in the order and on the IPUs in which they are traced.

    :func:`by_blocks` or ``flow.by_flow`` makes it. The variants of a step go through the stages side by side.
    """

    stages: List[Stage] = field(default_factory=list)
    stores: Dict[Term, List[Store]] = field(default_factory=dict)
    recomputes: bool = False  #: whether the backward pass computes activations again from the checkpoints
    passed_on: Set[str] = field(default_factory=set)  #: the weights that later stages get as activations
    followed: Set[str] = field(default_factory=set)  #: the weights for which a stage on their IPU was added
    #: The weights to detach in their own stage, since PopTorch would do that on IPU 0.
    frozen: Set[str] = field(default_factory=set)
    checkpoints: Set[Term] = field(default_factory=set)  #: what to keep, besides the step's own checkpoints

    @property
    def ipus(self) -> List[Optional[int]]:
        """Returns the IPU of each stage that a block begins, or ``None`` where only the options tell."""
        return [stage.block.ipu for stage in self.stages if stage.block is not None]

    def uses(self) -> Iterator[Tuple[int, Term]]:
        """Yields the number of the stage and the weight, for each use of one."""
        for number, stage in enumerate(self.stages):
            yield from ((number, each) for term in stage.terms for each in term.operands if each.op == "weight")

    def homes(self) -> Dict[str, int]:
        """Returns the IPU of each weight, which is the first that uses it."""
        homes: Dict[str, int] = {}
        for number, weight in self.uses():
            homes.setdefault(weight.args[0], self.stages[number].ipu)
        return homes


def stage_on(ipu: int) -> Stage:
    """Returns an empty stage on this IPU, with a block of our own."""
    return Stage(Block(("home", ipu), ipu, partial(import_poptorch().Block.start, ipu_id=ipu)), [])


def by_blocks(variants: List[Lowered], is_pipelined: bool, may_add_stages: bool) -> Schedule:
    """Returns the stages that the step has begun itself."""
    schedule = Schedule(recomputes=is_pipelined and any(variant.loss is not None for variant in variants))
    for count, variant in enumerate(variants):
        for name, term in variant.stores.items():
            schedule.stores.setdefault(term, []).append(Store(name, count))
    for stages in zip_longest(*map(_Blocks(schedule, is_pipelined, may_add_stages).stages_of, variants)):
        present = [stage for stage in stages if stage is not None]
        if len({stage.block and stage.block.identity for stage in present}) > 1:
            raise MisconfigurationException(
                "The micro-batches of one update go through different blocks, but they share one pipeline. Begin"
                " the same blocks for every batch."
            )
        terms = dict.fromkeys(term for stage in present for term in stage.terms)
        schedule.stages.append(Stage(present[0].block, list(terms)))
    return schedule


class _Blocks:
    """Follows each variant through its blocks, and notes in the schedule what becomes of the weights."""

    def __init__(self, schedule: Schedule, is_pipelined: bool, may_add_stages: bool) -> None:
        self._schedule, self._is_pipelined, self._may_add_stages = schedule, is_pipelined, may_add_stages
        self._homes: Dict[str, Hashable] = {}

    def stages_of(self, variant: Lowered) -> List[Stage]:
        """Returns the variant's stages, and refuses a buffer that is changed on another IPU than its own."""
        placed: List[Tuple[Any, Term]] = [
            (term.place.blocks, term) for term in variant.terms() if term.place is not None
        ]
        stages, begun = [Stage(None, [])], 0
        for blocks, term in sorted(placed, key=lambda pair: len(pair[0])):
            stages += [Stage(block, []) for block in blocks[begun:]]
            begun = len(blocks)
            for weight in term.operands:
                if weight.op == "weight":
                    self._note_use(weight, stages)
            stages[-1].terms.append(term)
            for name, _ in self._schedule.stores.get(term, ()):
                if self._homes.setdefault(name, self._where(stages)) != self._where(stages):
                    raise refusal(
                        f"The step changes `{name}` on another IPU than the one that first uses it, and a pipeline"
                        " keeps each buffer on one. Use and change it in layers of the same IPU, or give each a buffer"
                        " of its own.",
                        term.line,
                    )
        return stages

    def _where(self, stages: List[Stage]) -> Hashable:
        """Returns a key for the IPU of the last stage. Without a pipeline, all IPUs count as one."""
        block = stages[-1].block
        if block is None or not self._is_pipelined:
            return 0
        return f"block {len(stages)}" if block.ipu is None else block.ipu

    def _note_use(self, weight: Term, stages: List[Stage]) -> None:
        """Notes a weight's first IPU. For a use on another, adds a stage on the first, or has the weight passed on."""
        (name,) = weight.args
        home = self._homes.setdefault(name, self._where(stages))
        if home == self._where(stages) or name in self._schedule.passed_on:
            return
        if weight.has_gradient and self._may_add_stages and isinstance(home, int):
            stages.append(stage_on(home))
            self._schedule.followed.add(name)
        else:
            self._schedule.passed_on.add(name)

"""Execution strategies: which stage, phase and IPU each block of a model is given."""

from typing import Any, Dict, Iterable, NamedTuple, Optional, Sequence, Tuple, TypeVar, Union

from .enums import AutoStage, Liveness
from .option_set import assert_type

PhasedT = TypeVar("PhasedT", bound="_IPhasedExecution")

UNASSIGNED = -1


class Placement(NamedTuple):
    """Pipelines have no phases and phased execution numbers no stages: those are ``UNASSIGNED``."""

    stage: int
    phase: int
    ipu: int


class Stage:
    """Blocks that run together, on one IPU."""

    def __init__(self, *block_ids: str) -> None:
        for block_id in block_ids:
            assert_type("A block id", block_id, str)
        self._blocks = block_ids
        self._stage_id = self._phase_id = UNASSIGNED
        self._ipu: Optional[int] = None

    @property
    def blocks(self) -> Tuple[str, ...]:
        return self._blocks

    def ipu(self, ipu: int) -> "Stage":
        assert_type("ipu", ipu, int)
        self._ipu = ipu
        return self


class Phase:
    """Stages that run at the same time. Bare block ids make up a single stage."""

    def __init__(self, *arg: Any) -> None:
        only_stages = all(isinstance(item, Stage) for item in arg)
        assert only_stages or all(isinstance(item, str) for item in arg), (
            f"All arguments of a Phase must be block ids, or all Stages, but they are {arg!r}."
        )
        self.stages: Sequence[Stage] = arg if only_stages else [Stage(*arg)]

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> None:
        assert len(ipus) == len(self.stages), f"The phase has {len(self.stages)} stages: give one IPU each, not {ipus}."
        for index, ipu in enumerate(ipus):
            self.stages[index].ipu(ipu)


class _IExecutionStrategy:
    def __init__(self, stages: Iterable[Stage], auto_stage: Optional[AutoStage] = None) -> None:
        self._block_map: Dict[str, Stage] = {}
        for stage in stages:
            for block_id in stage.blocks:
                assert block_id not in self._block_map, f"{block_id} associated with more than one stage. List it once."
                self._block_map[block_id] = stage
        self._auto_stage = None if self._block_map else auto_stage

    def stage(self, block_id: str) -> Stage:
        assert block_id in self._block_map, f"Unknown block {block_id}: the strategy lists {list(self._block_map)}."
        return self._block_map[block_id]

    def backendOptions(self) -> Dict[str, Any]:
        return {}

    def onStartTracing(self) -> None:
        global _trace
        _trace = _Trace(self._block_map, self._auto_stage)

    def onEndTracing(self) -> None:
        global _trace
        _trace = None


class PipelinedExecution(_IExecutionStrategy):
    """Takes the stages in order (each a ``Stage``, a block id or a list of ids), or one ``AutoStage``."""

    def __init__(self, *args: Any) -> None:
        if len(args) == 1 and isinstance(args[0], AutoStage):
            super().__init__([], args[0])
            return
        stages = [_as_stage(arg) for arg in args]
        for number, stage in enumerate(stages):
            stage._stage_id = number
        super().__init__(stages, AutoStage.SameAsIpu)

    def backendOptions(self) -> Dict[str, Any]:
        return {"execution_mode": 0}


def _as_stage(blocks: Union[Stage, str, Iterable[str]]) -> Stage:
    if isinstance(blocks, Stage):
        return blocks
    return Stage(blocks) if isinstance(blocks, str) else Stage(*blocks)


class ShardedExecution(PipelinedExecution):
    """Places blocks as a pipeline does, but runs one stage at a time."""

    def backendOptions(self) -> Dict[str, Any]:
        return {"execution_mode": 1}


class _IPhasedExecution(_IExecutionStrategy):
    _serial: bool

    def __init__(self, *phases: Any) -> None:
        assert phases, "Phased execution has no AutoStage. List the phases."
        self._phases = [_as_phase(phase) for phase in phases]
        self._separate_backward_phase = False
        self._tensors_liveness = Liveness.AlwaysLive
        for number, phase in enumerate(self._phases):
            for stage in phase.stages:
                stage._phase_id = number
        super().__init__(stage for phase in self._phases for stage in phase.stages)

    def phase(self, phase: int) -> Phase:
        assert_type("phase", phase, int)
        assert phase >= 0, f"Phases are numbered from 0, so there is no phase {phase}."
        return self._phases[phase]

    def useSeparateBackwardPhase(self: PhasedT, use: bool = True) -> PhasedT:
        assert_type("use", use, bool)
        self._separate_backward_phase = use
        return self

    def backendOptions(self) -> Dict[str, Any]:
        return {
            "execution_mode": 2,
            "serial_phases_execution": self._serial,
            "separate_backward_phase": self._separate_backward_phase,
            "tensors_liveness": int(self._tensors_liveness),
        }


def _as_phase(members: Any) -> Phase:
    if isinstance(members, Phase):
        return members
    return Phase(*members) if isinstance(members, list) else Phase(members)


class SerialPhasedExecution(_IPhasedExecution):
    """Runs the phases one after another on the same IPUs."""

    _serial = True

    def setTensorsLiveness(self, liveness: Liveness) -> "SerialPhasedExecution":
        assert_type("liveness", liveness, Liveness)
        self._tensors_liveness = liveness
        return self


class ParallelPhasedExecution(_IPhasedExecution):
    """Alternates the phases between two groups of IPUs."""

    _serial = False

    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> "ParallelPhasedExecution":
        assert_type("off_chip", off_chip, bool)
        self._tensors_liveness = Liveness.OffChipAfterFwd if off_chip else Liveness.AlwaysLive
        return self


class _Trace:
    """The blocks met so far in one trace."""

    def __init__(self, listed: Dict[str, Stage], auto_stage: Optional[AutoStage]) -> None:
        self.stages = dict(listed)
        self.auto_stage = auto_stage
        self.auto_ids_used = 0

    def next_auto_id(self) -> str:
        self.auto_ids_used += 1
        return str(self.auto_ids_used - 1)

    def place(self, block_id: str, ipu_id: Optional[int]) -> Placement:
        if block_id not in self.stages:
            self.stages[block_id] = self._new_stage(block_id, ipu_id)
        stage = self.stages[block_id]
        ipu = next(choice for choice in (stage._ipu, ipu_id, stage._stage_id) if choice is not None)
        return Placement(stage._stage_id, stage._phase_id, ipu)

    def _new_stage(self, block_id: str, ipu_id: Optional[int]) -> Stage:
        assert self.auto_stage is not None, (
            f"Unknown Block '{block_id}': the execution strategy lists only {list(self.stages)}. Add it to a stage."
        )
        stage = Stage(block_id)
        if self.auto_stage is AutoStage.AutoIncrement:
            stage._stage_id = len(self.stages) + 1  # stage 0 holds what comes before the first block
        else:
            assert ipu_id is not None, (
                f"With AutoStage.SameAsIpu a block's stage is its IPU, but no IPU was specified for block {block_id}."
                " Pass ipu_id, or use PipelinedExecution(AutoStage.AutoIncrement)."
            )
            stage._stage_id = ipu_id
        return stage


_trace: Optional[_Trace] = None


def begin_block(user_id: Optional[str], ipu_id: Optional[int]) -> Optional[Placement]:
    """Places a block under the strategy that is tracing. Outside a trace, blocks mean nothing."""
    return None if _trace is None else _trace.place(user_id or _trace.next_auto_id(), ipu_id)


def next_auto_id() -> Optional[str]:
    return None if _trace is None else _trace.next_auto_id()


def reset_auto_id() -> None:
    if _trace is not None:
        _trace.auto_ids_used = 0

"""The programs of one stage: finds the one for a call, or compiles it."""

import os
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, Dict, Hashable, List, NamedTuple, Optional, Sequence, Tuple, Union

from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import WarningCache, rank_zero_info, rank_zero_warn
from ..base import errors, placement, trees, tuning
from ..base.imports import import_poptorch
from ..base.interrupts import announcing
from ..base.options import Geometry, confine_to_this_process
from ..lowering.fingerprint import fingerprint
from ..tape.graph import Kind, Node
from ..update import native
from ..update.native import NativeUpdate
from ..update.twin import Recipe
from . import memory, shared_executor
from .code import Code, Slot, variants_for
from .describing import describe
from .device import Device
from .layout import Execution, Layout, Planner
from .lockstep import Lockstep
from .program import Program, UncompiledExecutor
from .weights import Weights

FIXED_SHAPES = (
    "Pad sequences to a few lengths with `lightning_ipu.PaddedLoader(loader)`, and graphs with"
    " `torch_geometric.transforms.Pad`."
)
_FIXED_PATH = "Choose with `torch.where` in place of a branch, or switch off what changes, such as LayerDrop."
_SHAPES_BEFORE_ADVICE = 3


class Compilation(NamedTuple):
    """One compile of a step, as ``IPUStrategy.compilations`` lists it."""

    stage: Any
    reason: str
    seconds: float


@dataclass
class StageSettings:
    """What the programs of a stage have to know of the run. The Trainer's side keeps it current."""

    stage: Any
    step_name: str
    options: Any
    ipus_per_replica: Union[int, str]
    has_own_iterations: bool  #: whether the options' device iterations are ours to adapt
    cache_folder: Any
    compiles_only: bool
    max_compiles: int
    compilations: List[Compilation]  #: the strategy's list, which gets each compile
    descriptions: List[str]  #: the strategy's list, which gets the text of each program
    executors: Dict[Any, Any]  #: the strategy's dictionary, which gets the executor that the stage has used last
    period: Hashable = None  #: the epoch and the loader, within which the compiles are counted


class CallRequirements(NamedTuple):
    """What a training call asks of its program, besides the variants."""

    geometry: Geometry
    has_spare_slots: bool = False
    is_last_call: bool = False


class _Adjustments(NamedTuple):
    """To the stage's options."""

    device_iterations: int
    execution: Execution = Execution()
    keeps_buffers_apart: bool = False
    is_whole_step: bool = False
    cache_folder: Optional[str] = None


class ProgramCache:
    def __init__(
        self,
        settings: StageSettings,
        weights: Weights,
        device: Device,
        update: Optional[NativeUpdate],
        lockstep: Optional[Lockstep],
    ) -> None:
        self.settings, self._weights, self._device = settings, weights, device
        self._update, self._lockstep = update, lockstep
        self.programs: List[Program] = []  #: the most recently used comes first
        self.geometry = Geometry.of(settings.options)
        self.expects_spare_slots = False
        self._compiles: Dict[Hashable, int] = Counter()
        self._warnings = WarningCache()
        self._shapes: List[Dict[str, Any]] = []  # of the batches that have been compiled for
        # A period, and for each set of input shapes that it has compiled for, the shapes of that batch.
        self._input_shapes: Tuple[Hashable, Dict[Any, Any]] = None, {}
        self._has_advised = False
        self._remarks: Tuple[str, ...] = ()  # on the latest layout
        self._prepared: Optional[Tuple[Any, UncompiledExecutor]] = None

    def prepare(self) -> None:
        """Lightning's hooks may look at the executor before the first batch."""
        settings = self.settings
        adjustments = _Adjustments(settings.options.device_iterations)
        shell = self._shell(adjustments)
        self._prepared = (settings.options, adjustments, self._optimizer), shell
        settings.executors[settings.stage] = shell.executor

    def retire_all(self) -> None:
        while self.programs:
            self._device.retire(self.programs[-1])
            self.programs.pop()

    @property
    def _optimizer(self) -> Any:
        return None if self._update is None else self._update.optimizer

    @property
    def _recipe(self) -> Optional[Recipe]:
        return None if self._update is None else self._update.recipe

    def use_options(self, options: Any) -> None:
        self.settings.options, self.geometry = options, Geometry.of(options)

    def program_for(
        self, slots: Sequence[Slot], needs: Optional[CallRequirements] = None, is_guess: bool = False
    ) -> Program:
        """A compile for a guess does not count towards ``max_compiles``, since a guess must never end a run."""
        program = self.find(slots, needs) or self._compile(slots, needs, is_guess)
        if program is not self.programs[0]:
            self.programs.remove(program)
            self.programs.insert(0, program)
        self.settings.executors[self.settings.stage] = program.executor
        return program

    def find(self, slots: Sequence[Slot], needs: Optional[CallRequirements] = None) -> Optional[Program]:
        """The one with the fewest variants, since each costs the device a whole step, and then with fused norms."""
        plans = dict.fromkeys(slot.plan for slot in slots)
        found = [program for program in self.programs if self._serves(program, plans, needs)]
        return min(found, key=lambda each: (len(each.code.variants), each.code.masks_norms), default=None)

    def _serves(self, program: Program, plans: Any, needs: Optional[CallRequirements]) -> bool:
        code = program.code
        if any(code.variant_of(plan) is None for plan in plans) or program.is_outdated(self._weights):
            return False
        if needs is None:
            return True
        has_fused_norms = any(each.statistics for each in code.lowered)
        return (
            program.geometry == needs.geometry
            and not (needs.has_spare_slots and has_fused_norms)
            and program.follows(self._optimizer, self._recipe)
            and (len(code.variants) == 1 or code.trained == set().union(*(plan.trained for plan in plans)))
        )

    def _compile(self, slots: Sequence[Slot], needs: Optional[CallRequirements], is_guess: bool) -> Program:
        settings, recipe, started = self.settings, self._recipe, time.perf_counter()
        geometry = self.geometry if needs is None else needs.geometry
        code = self._code(slots, needs)
        shapes = [trees.shapes_of(getattr(slot, "batch", None)) for slot in slots]
        reason = self._reason(code, needs, shapes)
        if not is_guess:
            self._count(reason)
            self._advise_on_shapes(slots)
        layout = self._layout(code, geometry)
        shell, schedule = self._shell(self._adjustments(code, layout, geometry), code), layout.schedule
        factor = 1.0 if recipe is None else native.loss_factor(recipe, settings.options)
        program = Program(shell, code, schedule, factor)
        self._weights.require_own_memory(program.changed_weights)
        placement.check_pipeline(schedule.ipus, shell.executor.options, recipe is not None)
        placement.check_ipus(schedule.ipus, shell.executor.options, needs_hardware=not settings.compiles_only)
        inputs = code.inputs([slots[0]] * program.geometry.micro_batches)
        memory.report(schedule, code, program, is_first=not self.programs, step_name=settings.step_name)
        self._device.vacate()
        self._retire_for(program)
        with announcing("IPU: stopping when this compile has ended. Press Ctrl-C again in a moment to stop at once."):
            self._device.compile(program, inputs)
        self.programs.insert(0, program)
        self._shapes += filter(None, shapes)
        seconds = time.perf_counter() - started
        settings.compilations.append(Compilation(settings.stage, reason, seconds))
        title = f"`{settings.step_name}`, compiled because {reason}"
        settings.descriptions.append(describe(title, code, (slot.plan for slot in slots)))
        rank_zero_info(f"IPU: compiled `{settings.step_name}` in {seconds:.1f} s: {reason}")
        return program

    def _code(self, slots: Sequence[Slot], needs: Optional[CallRequirements]) -> Code:
        if needs is None:
            return Code(variants_for(slots, []), [], is_masked=False, masks_norms=False, is_whole_step=False)
        variants = variants_for(slots, [each for program in self.programs for each in program.code.variants])
        masks_norms = needs.has_spare_slots or self.expects_spare_slots
        trained = self._recipe.trained  # type: ignore[union-attr]
        return Code(variants, trained, needs.geometry.micro_batches > 1, masks_norms, is_whole_step=False)

    def _count(self, reason: str) -> None:
        settings = self.settings
        self._compiles[settings.period] += 1
        if self._compiles[settings.period] > settings.max_compiles:
            advice = FIXED_SHAPES if "shape" in reason else _FIXED_PATH
            raise MisconfigurationException(
                f"`{settings.step_name}` has been compiled {settings.max_compiles} times in this epoch and needs it"
                f" again, because {reason}. Each compile takes minutes on an IPU. {advice} Or raise"
                " `IPUStrategy(max_compiles=...)`."
            )

    def _advise_on_shapes(self, slots: Sequence[Slot]) -> None:
        """A loader's short last batch makes a second shape, but a third means that they keep changing."""
        period, shapes = self._input_shapes
        if period != self.settings.period:
            self._input_shapes = period, shapes = self.settings.period, {}
        before = len(shapes)
        for slot in slots:
            batch = trees.shapes_of(getattr(slot, "batch", None))
            if all(batch != other for other in shapes.values()):
                shapes.setdefault(tuple(leaf.form.shape for leaf in slot.plan.leaves), batch)
        if before < _SHAPES_BEFORE_ADVICE <= len(shapes) and not self._has_advised:
            self._has_advised, (first, *others) = True, shapes.values()
            rank_zero_warn(
                f"The batches for `{self.settings.step_name}` have had {len(shapes)} different shapes so far:"
                f" {_difference(first, others) or 'they hold other tensors'}. Each takes a compile, which is"
                f" minutes on an IPU, and training stops after {self.settings.max_compiles}. {FIXED_SHAPES}"
            )

    def _retire_for(self, new: Program) -> None:
        for position, old in reversed(list(enumerate(self.programs))):
            if self._replaces(new, old) or old.is_outdated(self._weights) or position >= self.settings.max_compiles - 1:
                self.programs.remove(old)
                self._device.retire(old)

    def _replaces(self, new: Program, old: Program) -> bool:
        variants = old.code.variants
        return (
            new.twin is not None
            and (old.geometry, old.recipe, len(variants)) == (new.geometry, new.recipe, len(new.code.variants))
            and all(any(each.is_like(variant) for each in new.code.variants) for variant in variants)
            and not (new.code.masks_norms and any(each.statistics for each in old.code.lowered))
        )

    def _reason(self, code: Code, needs: Optional[CallRequirements], shapes: List[Dict[str, Any]]) -> str:
        if not self.programs:
            return "this is its first batch"
        latest = self.programs[0]
        new = sorted(code.nodes.difference(*(each.code.nodes for each in self.programs)), key=lambda node: node.order)
        changed = latest.code.changed_constant()
        if changed is not None and changed in code.nodes:
            return f"a {'number' if changed.kind is Kind.NUMBER else 'tensor'} at {changed.line} has changed"
        if needs is not None and needs.is_last_call and (new or needs.has_spare_slots):
            advice = " (`drop_last=True` saves this compile)" if new else ""
            return f"the epoch's last batches are fewer or shorter{advice}"
        unseen = [each for each in shapes if each not in self._shapes]
        difference = _difference(self._shapes[-1], unseen) if self._shapes else None
        if new and difference is not None:
            return difference
        if new:
            return _describe(new, latest.code.nodes - code.nodes)
        if latest.is_outdated(self._weights):
            return "the module has other weights"
        if not latest.follows(self._optimizer, self._recipe):
            return "the optimizer or the set of trained parameters has changed"
        if needs is not None and needs.geometry != latest.geometry:
            return f"a call now takes {needs.geometry} micro-batches"
        return "the batches of one call take different paths" if len(code.variants) > 1 else "it keeps other results"

    def _layout(self, code: Code, geometry: Geometry) -> Layout:
        settings = self.settings
        planner = Planner(code, self._recipe, settings.options, geometry, settings.has_own_iterations)
        layout = planner.layout(settings.ipus_per_replica, needs_hardware=not settings.compiles_only)
        for remark in layout.remarks:
            if remark not in self._remarks:
                rank_zero_info(f"IPU: for `{settings.step_name}`, {remark}")
        self._remarks = layout.remarks
        return layout

    def _adjustments(self, code: Code, layout: Layout, geometry: Geometry) -> _Adjustments:
        schedule, settings = layout.schedule, self.settings
        stages = placement.count_stages(schedule.ipus)
        may_fill = stages > 1 and self._update is None and settings.has_own_iterations
        fills_pipeline = may_fill and placement.is_pipelined(layout.execution.apply(settings.options.clone()))
        return _Adjustments(
            max(geometry.device_iterations, stages if fills_pipeline else 1),
            layout.execution,
            bool(schedule.stores),  # each replica has its own statistics, as with PopART's batch norm
            code.is_whole_step,
            self._cache_folder(code, geometry),
        )

    def _cache_folder(self, code: Code, geometry: Geometry) -> Optional[str]:
        """PopART would take a program with other constants for the same, so each gets a folder of its own."""
        folder, popart, recipe = self.settings.cache_folder, self.settings.options._Popart.options, self._recipe
        if folder is None and popart.get("enableEngineCaching"):
            folder = popart.get("cachePath", "session_cache")
        if folder is None:
            return None
        update = None if recipe is None else (recipe.attributes, native.loss_factor(recipe, self.settings.options))
        return os.path.join(folder, fingerprint(code.lowered, geometry, update))

    def _shell(self, adjustments: _Adjustments, code: Optional[Code] = None) -> UncompiledExecutor:
        recipe, prepared, self._prepared = self._recipe, self._prepared, None
        if prepared is not None and prepared[0] == (self.settings.options, adjustments, self._optimizer):
            shell = prepared[1]
            has_all = code is None or code.weight_names <= shell.weight_names
            if has_all and (shell.generation, shell.recipe) == (self._weights.generation, recipe):
                return shell
        shell = UncompiledExecutor(self._weights, self._options(adjustments, recipe), self._optimizer, recipe, code)
        if self._lockstep is not None and recipe is not None:
            shared_executor.share(shell, self._lockstep)
        return shell

    def _options(self, adjustments: _Adjustments, recipe: Optional[Recipe]) -> Any:
        poptorch, settings = import_poptorch(), self.settings
        options = settings.options.clone()
        if not (options.defaultOutputMode() or options.output_mode == poptorch.OutputMode.All):
            self._warnings.warn(
                "The `outputMode` in the options has no effect under Lightning: logging and metrics need the results"
                " of every micro-batch. Return less from the step to transfer less."
            )
        options.outputMode(poptorch.OutputMode.All)
        options.appendToLocationExcludes(errors.OWN_FOLDER)
        options.deviceIterations(adjustments.device_iterations)
        tuning.tune(options, recipe is not None, adjustments.is_whole_step)
        if adjustments.cache_folder is not None:
            options.enableExecutableCaching(adjustments.cache_folder)
        if settings.compiles_only and options.connection_type != poptorch.ConnectionType.Never:
            options.useOfflineIpuTarget()
        adjustments.execution.apply(options)
        if adjustments.keeps_buffers_apart:
            options.broadcastBuffers(False)
        if recipe is None:
            confine_to_this_process(options)
        elif native.loss_factor(recipe, options) != 1:
            options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
        if recipe is not None and recipe.adapts_loss_scaling:
            options.Training.setAutomaticLossScaling(True)
        return options


def _difference(known: Dict[str, Any], batches: List[Dict[str, Any]]) -> Optional[str]:
    """Names the first tensor of these batches that has another shape than the known one."""
    for shapes in batches:
        for path, shape in shapes.items():
            if shape != known.get(path, shape):
                return f"`{path}` has the shape {shape} in place of {known[path]}"
    return None


def _describe(new: List[Node], gone: Any) -> str:
    first = new[0]
    if first.kind is Kind.WEIGHT:
        return f"it uses `{first.name}` in a new way"
    old = [node for node in gone if node.kind is Kind.INPUT and node.line == first.line]
    if first.kind is not Kind.INPUT or not old:
        return f"it takes another path at {first.line}"
    before, after = (node.results[0].form for node in (min(old, key=lambda node: node.order), first))
    dtype = str(after.dtype).replace("torch.", "")
    return f"it has a {dtype} tensor of shape {tuple(after.shape)} in place of {tuple(before.shape)} at {first.line}"

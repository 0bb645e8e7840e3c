"""Tells the user why a step is compiled, and stops a run that keeps compiling."""

from collections import Counter
from typing import Any, Collection, Dict, Hashable, List, Optional, Sequence

from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_info, rank_zero_warn
from ..base import trees
from ..tape.graph import Kind, Node
from ..update.twin import Recipe
from .code import Code
from .describing import describe
from .program import Program
from .settings import CallRequirements, Compilation, StageSettings
from .slot import Slot
from .weights import Weights

_FIXED_SHAPES = (
    "Pad sequences to a few lengths with `lightning_ipu.PaddedLoader(loader)`, and graphs with"
    " `torch_geometric.transforms.Pad`."
)
_FIXED_PATH = "Choose with `torch.where` in place of a branch, or switch off what changes, such as LayerDrop."
_SHAPES_BEFORE_ADVICE = 3

BatchShapes = Dict[str, Any]  #: the shape of each tensor of a batch, by the expression that leads to it


def batch_shapes(slot: Slot) -> BatchShapes:
    """Returns the shapes in the slot's batch. A guess has no batch, and so no shapes."""
    return trees.shapes_of(getattr(slot, "batch", None))


class CompileReporter:
    """Explains, counts and records the compiles of one ``ProgramCache``. It has no say in what is compiled."""

    def __init__(self, settings: StageSettings, weights: Weights) -> None:
        self._settings, self._weights = settings, weights
        self._compiles: Dict[Hashable, int] = Counter()  # by period
        self._compiled_shapes: List[BatchShapes] = []  # of the batches that have been compiled for
        self._period: Hashable = None
        # For each set of input shapes that this period has compiled for, the shapes of that batch.
        self._shapes_in_period: Dict[Hashable, BatchShapes] = {}
        self._has_advised = False
        self._remarks: Sequence[str] = ()  # on the latest layout

    def reason(
        self,
        code: Code,
        slots: Sequence[Slot],
        needs: Optional[CallRequirements],
        programs: List[Program],
        optimizer: Any,
        recipe: Optional[Recipe],
    ) -> str:
        """Returns why ``code`` is compiled, as the words after "because". ``programs`` begin with the latest in use."""
        if not programs:
            return "this is its first batch"
        latest = programs[0]
        new = sorted(code.nodes.difference(*(each.code.nodes for each in programs)), key=lambda node: node.order)
        changed = latest.code.changed_constant()
        if changed is not None and changed in code.nodes:
            return f"a {'number' if changed.kind is Kind.NUMBER else 'tensor'} at {changed.line} has changed"
        if needs is not None and needs.is_last_call and (new or needs.has_spare_slots):
            advice = " (`drop_last=True` saves this compile)" if new else ""
            return f"the epoch's last batches are fewer or shorter{advice}"
        if new:
            return self._new_shape(slots) or _describe_new_nodes(new, latest.code.nodes - code.nodes)
        if latest.is_outdated(self._weights):
            return "the module has other weights"
        if not latest.follows(optimizer, recipe):
            return "the optimizer or the set of trained parameters has changed"
        if needs is not None and needs.geometry != latest.geometry:
            return f"a call now takes {needs.geometry} micro-batches"
        return "the batches of one call take different paths" if len(code.variants) > 1 else "it keeps other results"

    def _new_shape(self, slots: Sequence[Slot]) -> Optional[str]:
        """Names a tensor of these batches whose shape no compile has seen, or returns ``None``."""
        if not self._compiled_shapes:
            return None
        unseen = [shapes for shapes in map(batch_shapes, slots) if shapes not in self._compiled_shapes]
        return _difference(self._compiled_shapes[-1], unseen)

    def count(self, reason: str) -> None:
        """Counts a compile that is about to begin, and refuses it if this period has had ``max_compiles``."""
        settings = self._settings
        self._compiles[settings.period] += 1
        if self._compiles[settings.period] > settings.max_compiles:
            advice = _FIXED_SHAPES if "shape" in reason else _FIXED_PATH
            raise MisconfigurationException(
                f"`{settings.step_name}` has been compiled {settings.max_compiles} times in this epoch and needs it"
                f" again, because {reason}. Each compile takes minutes on an IPU. {advice} Or raise"
                " `IPUStrategy(max_compiles=...)`."
            )

    def advise_on_shapes(self, slots: Sequence[Slot]) -> None:
        """Warns once if the shapes keep changing. A short last batch makes a second shape, so that takes a third."""
        settings = self._settings
        if self._period != settings.period:
            self._period, self._shapes_in_period = settings.period, {}
        shapes = self._shapes_in_period
        before = len(shapes)
        for slot in slots:
            batch = batch_shapes(slot)
            if batch not in shapes.values():
                shapes.setdefault(tuple(leaf.form.shape for leaf in slot.plan.leaves), batch)
        if before < _SHAPES_BEFORE_ADVICE <= len(shapes) and not self._has_advised:
            self._has_advised = True
            first, *others = shapes.values()
            rank_zero_warn(
                f"The batches for `{settings.step_name}` have had {len(shapes)} different shapes so far:"
                f" {_difference(first, others) or 'they hold other tensors'}. Each takes a compile, which is"
                f" minutes on an IPU, and training stops after {settings.max_compiles}. {_FIXED_SHAPES}"
            )

    def show_remarks(self, remarks: Sequence[str]) -> None:
        """Prints the remarks on a layout, except those that the layout before had too."""
        for remark in remarks:
            if remark not in self._remarks:
                rank_zero_info(f"IPU: for `{self._settings.step_name}`, {remark}")
        self._remarks = remarks

    def note_compiled(self, code: Code, slots: Sequence[Slot], reason: str, seconds: float) -> None:
        """Adds a finished compile to the strategy's lists, and prints a line about it."""
        settings = self._settings
        self._compiled_shapes += filter(None, map(batch_shapes, slots))
        settings.compilations.append(Compilation(settings.stage, reason, seconds))
        title = f"`{settings.step_name}`, compiled because {reason}"
        settings.descriptions.append(describe(title, code, (slot.plan for slot in slots)))
        rank_zero_info(f"IPU: compiled `{settings.step_name}` in {seconds:.1f} s: {reason}")


def _difference(known: BatchShapes, batches: List[BatchShapes]) -> Optional[str]:
    """Names the first tensor of these batches that has another shape than the known one."""
    for shapes in batches:
        for path, shape in shapes.items():
            if shape != known.get(path, shape):
                return f"`{path}` has the shape {shape} in place of {known[path]}"
    return None


def _describe_new_nodes(new: List[Node], gone: Collection[Node]) -> str:
    """Says what the first of the ``new`` nodes changes. ``gone`` are the nodes that only the latest program has."""
    first = new[0]
    if first.kind is Kind.WEIGHT:
        return f"it uses `{first.name}` in a new way"
    old = [node for node in gone if node.kind is Kind.INPUT and node.line == first.line]
    if first.kind is not Kind.INPUT or not old:
        return f"it takes another path at {first.line}"
    before, after = (node.results[0].form for node in (min(old, key=lambda node: node.order), first))
    dtype = str(after.dtype).replace("torch.", "")
    return f"it has a {dtype} tensor of shape {tuple(after.shape)} in place of {tuple(before.shape)} at {first.line}"

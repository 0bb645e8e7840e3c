"""Decides where a step's tail begins: the calls that only the host can compute, and all that follows from them.

The rest is the trunk. What the device needs of the tail, such as the gradient of a trunk's result, is a crossing: an
input that is the same node in every step, so that one program serves whatever the tail looks like.
"""

import re
from typing import Any, Callable, Dict, Hashable, List, Optional, Set
from weakref import WeakKeyDictionary

import torch

from ...utilities.rank_zero import rank_zero_info
from ..base.calls import map_tensors, tensors_in
from ..base.errors import quoted, users_line
from ..base.storages import storage_id
from .graph import Call, Cut, Kind, Node, Operand, TensorMetadata, Value
from .tracker import Tracker

_WIDE_TYPES = (torch.double, torch.cfloat, torch.cdouble)
#: These round a float64 operand at once, as the host does when it sends one.
_ROUNDING = {"__setitem__", "copy_", "to"}
_SELECTING = {"__getitem__", "narrow", "split", "topk"}
#: Trying to lower a call takes time, so only these families are tried.
_MAY_LACK_A_FORM = re.compile(r"linalg_|special_|fake_quantize|svd|eig|pinverse|^norm$|nuclear|roi_|deform_")
_STEPS_WITH_NEW_SHAPES = 3
_STEPS_TO_FORGET = 16


class _ShapeHistory:
    """Holds one function's calls on one result of the trunk, with the shapes that they have had.

    That pair is a *site*.
    """

    def __init__(self) -> None:
        self.shapes: Set[Hashable] = set()
        self.steps: Set[int] = set()  #: those that have brought a new shape, or new calls that follow from several
        self.calls: List[Call] = []
        self.cut: Optional[Cut] = None


class Tails:
    """Finds the calls at which tails begin. Each ``Recorder`` makes one.

    It looks at each call once, when the call becomes a node. So a step that is like an earlier one pays nothing.
    """

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._sites: Dict[Hashable, _ShapeHistory] = {}
        self._cuts: Dict[Hashable, Cut] = {}  # by the user's line
        self._site_before: WeakKeyDictionary[Node, _ShapeHistory] = WeakKeyDictionary()  # the nearest, for each call
        self._steps = self._forgotten_at = 0
        self._has_told = False
        self.follows_shapes = True  #: whether shapes that keep changing may begin a tail in the running step
        #: Tells whether the device has a form of a call. The queue sets it, since lowering comes after the tape.
        self.can_lower: Callable[[Call], bool] = lambda node: True

    def begin_step(self) -> None:
        self._steps += 1

    def begin_pass(self) -> None:
        """Forgets old shapes at the start of a pass over a loader.

        A shape that changes once in a long epoch is worth a program of its own.
        """
        if self._steps - self._forgotten_at >= _STEPS_TO_FORGET:
            self._forgotten_at = self._steps
            self._sites = {key: site for key, site in self._sites.items() if site.cut is not None}
            self._site_before.clear()

    def cut_at(self, node: Call) -> Optional[Cut]:
        """Returns why a tail begins at this new call, if one does."""
        dtype = _wide_type(node)
        if dtype is not None:
            return Cut(f"an IPU has no {str(dtype).replace('torch.', '')}", node.name, node.line)
        if _MAY_LACK_A_FORM.search(node.name) and not self.can_lower(node):
            return Cut("an IPU has no form of it", node.name, node.line)
        self._note_follower(node)
        return self._cut_for_shapes(node)

    def _note_follower(self, node: Call) -> None:
        """Counts a new call against the site that it follows from. A few shapes, taken in a loop, make many graphs."""
        sites = [self._site_before[value.node] for value in node.operands if value.node in self._site_before]
        site = max(sites, key=lambda each: len(each.shapes), default=None)
        if site is None:
            return
        self._site_before[node] = site
        if len(site.shapes) > 1 and site.calls:
            site.steps.add(self._steps)
            if len(site.steps) >= _STEPS_WITH_NEW_SHAPES and self.follows_shapes:
                self._cut_line(site.calls[0])

    def _cut_for_shapes(self, node: Call) -> Optional[Cut]:
        """Returns a cut if the call joins a result of the trunk with shapes that keep changing.

        A layer whose input changes its shape is no such call: all of the model would follow it to the host.
        """
        trunk = [value for value in node.operands if value.node.follows_weights]
        shapes = [value.form.shape for value in node.operands if not value.node.follows_weights]
        shapes += [value.form.shape for value in node.results if node.name in _SELECTING]
        if not (shapes and any(value.node.follows_inputs for value in trunk)):
            return None
        places = ((value.node.order, value.node.results.index(value)) for value in trunk)
        site = self._sites.setdefault((node.func, *places), _ShapeHistory())
        site.cut = site.cut or self._cuts.get(_line_key(node))
        if site.cut is None:
            if tuple(shapes) not in site.shapes:
                site.shapes.add(tuple(shapes))
                site.steps.add(self._steps)
            # A loader may have a few shapes. Those that the weights decide go on changing.
            enough = 2 if self._tracker.step.reads else _STEPS_WITH_NEW_SHAPES
            if len(site.steps) < enough or not self.follows_shapes:
                site.calls.append(node)
                if len(site.shapes) > 1 or node not in self._site_before:
                    self._site_before[node] = site
                return None
            self._cut_line(site.calls[0])
        return site.cut

    def _cut_line(self, call: Call) -> None:
        """Begins a tail at all sites on the call's line.

        A line in a loop over images has a site for each image. If they were cut one by one, each would take a compile.
        """
        place, cut = _line_key(call), Cut("its shapes change from batch to batch", call.name, call.line)
        self._cuts[place] = cut
        for site in self._sites.values():
            if site.calls and _line_key(site.calls[0]) == place:
                for earlier in site.calls:
                    earlier.is_superseded = True
                site.cut, site.calls = cut, []
        self.tell(cut)

    def take_over(self, func: Callable, arguments: Any, result: Any) -> Any:
        """Begins a tail at a call that looks at values, and returns its result with stand-ins.

        The host has made the call already, and got ``result``.
        """
        tracker, returned = self._tracker, tensors_in(result)
        operands = list(map(tracker.value, tensors_in(arguments)))
        positions = iter(range(len(operands)))
        picks = [position for position, each in enumerate(returned) if each.requires_grad]
        forms = [TensorMetadata.of(returned[position], 0, True) for position in picks]
        node = Call(func, map_tensors(arguments, lambda _: Operand(next(positions))), operands, forms, tracker.place)
        node.picks, node.line = picks, users_line()
        node.cut = node.cut or Cut("what it does depends on the values that it gets", node.name, node.line)
        made = {id(returned[position]): tracker.stand_in(value) for position, value in zip(picks, node.results)}
        return map_tensors(result, lambda each: made.get(id(each), each))

    def tell(self, cut: Cut) -> None:
        """Tells the user of the stage's first tail."""
        if not self._has_told:
            self._has_told = True
            rank_zero_info(
                f"IPU: the host computes `{cut.name}` and all that follows from it, since {cut.reason}."
                f" The IPU computes the rest.{quoted(cut.line)}"
            )

    def cross(self, place: Any, source: Value) -> Value:
        """Returns the input that takes a value of the tail to the device. ``place`` says what it is there."""
        tracker, step, form = self._tracker, self._tracker.step, source.form
        key = Tails, place, form.shape, form.dtype
        node = tracker.find(key)
        if node is None:
            node = tracker.add(key, Node(Kind.INPUT, [form._replace(requires_grad=False).dense()]))
            node.line, node.follows_gradient = source.node.line, source.node.follows_gradient
        step.add_crossing(node.results[0], source)
        if source.node.cut is not None:
            self.tell(source.node.cut)
        return node.results[0]


def are_apart(first: Any, second: Any) -> bool:
    """Tells whether the tensors of two trees share no memory."""
    return set(map(storage_id, tensors_in(first))).isdisjoint(map(storage_id, tensors_in(second)))


def _line_key(node: Call) -> Hashable:
    """Returns what the calls of one function on one line share.

    The number of operands tells ``x[mask]`` from the ``x[0]`` on the same line.
    """
    return node.func, node.line, len(node.operands)


def _wide_type(node: Call) -> Optional[torch.dtype]:
    """Returns the type in which the call computes if an IPU lacks that type, and ``None`` otherwise.

    Beside a tensor with dimensions, torch takes one without for a number, and computes in the other's type.
    """
    has_dimensions = any(value.form.shape and value.form.dtype.is_floating_point for value in node.operands)
    operands = [value for value in node.operands if value.form.shape or not has_dimensions]
    values = node.results if node.name in _ROUNDING else [*node.results, *operands]
    return next((value.form.dtype for value in values if value.form.dtype in _WIDE_TYPES), None)

"""Shares a model's layers out among IPUs: consecutive ones together, evenly, and within the memory."""

import math
import operator
from collections import Counter
from typing import Callable, Dict, List, Optional, Set, Tuple

from ..lowering.flow import Flow, owner_of
from ..lowering.layer_groups import layers_of
from ..lowering.terms import Term
from ..update.twin import Recipe
from . import memory

_Cost = Callable[[int, int, int], float]  #: of an IPU, given its number, its first layer and the layer after its last


class Partition:
    """Knows the memory and the work of each layer, and finds the best way to cut the layers into runs.

    A tied head counts for the layer whose weight it uses, since it runs there.
    """

    def __init__(
        self, terms: List[Term], checkpoints: Set[Term], recipe: Optional[Recipe], is_whole_step: bool, at_least: int
    ) -> None:
        """Groups the terms into ``at_least`` layers if it can. ``checkpoints`` are the ones within layers."""
        self.layers = layers_of(terms, at_least)
        trains = recipe is not None or is_whole_step
        flow = Flow(terms, {name: index for index, layer in enumerate(self.layers) for name in layer}, is_whole_step)
        #: The given checkpoints, and the activations that go from one layer to another.
        self.checkpoints = checkpoints | {
            each
            for term in terms
            for each in term.operands
            if each.has_gradient and each in flow.anchored and flow.ipu_of(each) != flow.ipu_of(term)
        }
        members: List[List[Term]] = [[] for _ in flow.ipus]
        for term in terms:
            members[flow.ipu_of(term)].append(term)
        self._sizes: List[Dict[str, int]] = [Counter() for _ in members]
        for weight in {each for term in terms for each in term.operands if each.op == "weight"}:
            memory.add_weight(self._sizes[flow.homes.get(owner_of(weight.args[0]), 0)], weight, recipe)
        self._work = [sum(map(_work_of, each)) for each in members]
        self._kept = [memory.kept_bytes(each, trains, checkpoints) for each in members]
        self._handed_on = [sum(map(memory.bytes_of, self.checkpoints.intersection(each))) for each in members]
        self._is_whole_step = is_whole_step
        self._extra_stages = 1 if len(flow.ipus) > len(self.layers) else 0  # where the work goes back to a weight

    def homes(self, ipus: int, limit: float, is_pipelined: bool, shares: Dict[str, float]) -> Dict[str, int]:
        """Returns each weight's IPU. ``shares`` tell how much of each kind of tensor is on the chip.

        A pipeline is as slow as its busiest IPU. Sharded IPUs take turns, so there only the memory is evened out.
        """
        ipus, count = min(ipus, len(self.layers)), len(self.layers)
        resident = [sum(size * shares[column] for column, size in sizes.items()) for sizes in self._sizes]

        def size(ipu: int, start: int, stop: int) -> float:
            if self._is_whole_step:
                return sum(resident[start:stop]) + sum(self._kept[start:stop])
            under_way = 2 * (ipus + self._extra_stages - 1 - ipu) + 1 if is_pipelined else 1
            handed_on = under_way * sum(self._handed_on[start:stop])
            return sum(resident[start:stop]) + handed_on + max(self._kept[start:stop])

        def unevenness(ipu: int, start: int, stop: int) -> float:
            taken = size(ipu, start, stop)
            return math.inf if taken > limit else float(sum(self._work[start:stop]) if is_pipelined else taken) ** 2

        least_peak, _ = _cheapest(count, ipus, size, max)
        limit = max(limit, least_peak) if is_pipelined else least_peak
        _, stops = _cheapest(count, ipus, unevenness, operator.add)
        runs = (self.layers[start:stop] for start, stop in zip([0, *stops], stops))
        return {name: ipu for ipu, run in enumerate(runs) for layer in run for name in layer}


def _work_of(term: Term) -> int:
    """Counts the multiplications of a product, and one for each element of anything else that is computed."""
    if term.op == "matmul":
        return term.size * term.operands[0].shape[-1]
    if term.op == "convolution":
        return term.size * term.operands[1].size // term.shape[1]
    return 0 if term.op in memory.SHARE_MEMORY else term.size


def _cheapest(count: int, ipus: int, cost: _Cost, combine: Callable[[float, float], float]) -> Tuple[float, List[int]]:
    """Returns the least combined cost of ``count`` layers on these IPUs, and where each IPU's layers stop."""
    best: Dict[int, Tuple[float, List[int]]] = {0: (0.0, [])}  # both, for each number of layers placed so far
    for ipu in range(ipus):
        best = {
            stop: min(
                (combine(total, cost(ipu, start, stop)), [*stops, stop])
                for start, (total, stops) in best.items()
                if start < stop
            )
            for stop in range(ipu + 1, count - ipus + ipu + 2)
        }
    return best[count]

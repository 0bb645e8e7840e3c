"""Splits a sequence of sizes into consecutive runs, as evenly as can be."""

from itertools import accumulate
from typing import Callable, Dict, List, Sequence, Tuple


def balanced_counts(sizes: Sequence[int], parts: int) -> List[int]:
    """The lengths of `parts` non-empty runs whose largest total is the smallest possible.

    Among such splits it takes the one with the most even totals, and then the most even lengths.
    """
    offsets = [0, *accumulate(sizes)]
    (limit,), _ = _cheapest_split(offsets, parts, (0,), lambda cost, total, length: (max(cost[0], total),))
    _, counts = _cheapest_split(
        offsets,
        parts,
        (0, 0, 0),
        lambda cost, total, length: (cost[0] + (total > limit), cost[1] + total**2, cost[2] + length**2),
    )
    return counts


_Cost = Tuple[int, ...]


def _cheapest_split(
    offsets: Sequence[int], parts: int, no_cost: _Cost, add_run: Callable[[_Cost, int, int], _Cost]
) -> Tuple[_Cost, List[int]]:
    """Dynamic programming: after round k, ``best[end]`` is the cheapest split of the first `end` sizes in k runs."""
    best: Dict[int, Tuple[_Cost, List[int]]] = {0: (no_cost, [])}
    for runs in range(1, parts + 1):
        best = {
            end: min(
                (add_run(cost, offsets[end] - offsets[start], end - start), [*counts, end - start])
                for start, (cost, counts) in best.items()
                if start < end
            )
            for end in range(runs, len(offsets))
        }
    return best[len(offsets) - 1]

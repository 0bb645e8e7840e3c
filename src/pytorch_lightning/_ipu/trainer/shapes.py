"""Says before the first compile if the batches change their shape so often that the run would stop."""

from contextlib import closing
from typing import Any, Dict, List, Set

from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_warn
from ..base import trees
from ..batching.survey import Shapes, shapes_ahead
from ..device.cache import FIXED_SHAPES
from ..tape.graph import Kind
from ..tape.step import Step

_BATCHES_FOR_EACH_COMPILE, _HARMLESS = 4, 4


def check(loader: Any, batches: float, step: Step, step_name: str, max_compiles: int) -> None:
    """``step`` is that of the first of ``batches``. It tells which sizes reach the device."""
    seen: List[Shapes] = []
    try:
        with closing(shapes_ahead(loader, int(min(batches, _BATCHES_FOR_EACH_COMPILE * max_compiles)))) as ahead:
            for shapes in ahead:
                seen.append(shapes)
                if seen[_HARMLESS:] and all(each == seen[0] for each in seen):
                    return
    except Exception:  # the loop will come to this batch itself, or the loader works only in its own way
        return
    inputs = [leaf.form.shape for leaf in step.plan.leaves if leaf.node.kind is Kind.INPUT]
    sizes, first = {size for shape in inputs for size in shape}, trees.shapes_of(step.batch)
    changing = [
        path for path, dims in _changing_dims(seen, first).items() if any(first[path][d] in sizes for d in dims)
    ]
    kinds = list(dict.fromkeys(tuple(shapes.get(path) for path in changing) for shapes in seen))
    if len(kinds) <= min(_HARMLESS, max_compiles):
        return
    examples = ", ".join(map(str, list(dict.fromkeys(kind[0] for kind in kinds))[:3]))
    message = (
        f"The first {len(seen)} batches for `{step_name}` have {len(kinds)} different shapes: `{changing[0]}` is"
        f" {examples} and so on. Each takes a compile, which is minutes on an IPU"
    )
    if len(kinds) > max_compiles:
        raise MisconfigurationException(f"{message}, and `max_compiles` is {max_compiles}. {FIXED_SHAPES}")
    rank_zero_warn(f"{message}. {FIXED_SHAPES}")


def _changing_dims(seen: List[Shapes], first: Shapes) -> Dict[str, Set[int]]:
    return {
        path: {
            dim for shapes in seen for dim, (one, other) in enumerate(zip(shape, shapes.get(path, ()))) if one != other
        }
        for path, shape in first.items()
    }

"""A lower bound of the memory that a program takes on each IPU. It leaves out code, exchange and temporaries."""

from collections import Counter, defaultdict
from typing import Any, Dict, Iterator, List, Optional, Tuple

import torch

from ...utilities.rank_zero import rank_zero_info, rank_zero_warn
from ..base import placement
from ..lowering.stages import Schedule
from ..lowering.terms import Term
from ..update.twin import Recipe
from .code import Code
from .program import Program

CHIP = 900 * 10**6  #: bytes of a Mk2
_COLUMNS = ("weights", "gradients", "optimizer", "activations")
_PRODUCTS = {"convolution", "matmul"}
_KEEP_THEIR_RESULT = {"softmax", "log_softmax"}
_SHARE_MEMORY = {"detach", "expand", "permute", "reshape", "same"}
_LOCATIONS = dict(zip(_COLUMNS, ("weight", "accumulator", "optimizer", "activation")))

Bound = Dict[int, Dict[str, int]]  #: bytes, by IPU and column


def _bytes(term: Term, dtype: Optional[torch.dtype] = None) -> int:
    return term.size * min(torch.empty(0, dtype=dtype or term.dtype).element_size(), 4)


def _source(term: Term) -> Term:
    while term.op in _SHARE_MEMORY:
        term = term.operands[0]
    return term


def _kept_by(term: Term) -> Iterator[Term]:
    """What its gradient needs of the forward pass, at the least."""
    if term.op in _KEEP_THEIR_RESULT and term.has_gradient:
        yield term
    for own, other in (term.operands[:2], term.operands[1::-1]) if term.op in _PRODUCTS else ():
        source = _source(own)
        is_weight = (_source(source.operands[0]) if source.op == "cast" else source).op in ("weight", "constant")
        if other.has_gradient and not is_weight:
            yield source


def _state_types(recipe: Recipe, name: str) -> List[torch.dtype]:
    momentum, _, centred = next(each for (_, names), each in zip(recipe.groups, recipe.switches) if name in names)
    first, second = (recipe.attributes.get(f"{order}_order_momentum_accum_type") for order in ("first", "second"))
    if recipe.kind == "SGD":
        is_apart = momentum and not recipe.attributes.get("use_combined_accum")
        return [recipe.attributes.get("velocity_accum_type") or torch.float] * is_apart
    count = 1 + momentum + centred if recipe.kind == "RMSprop" else 2
    return [each or torch.float for each in (first, second, second)[:count]]


def _activations(terms: List[Term], recomputes: bool) -> Tuple[int, int]:
    """The bytes that each micro-batch under way keeps, and those that only one needs at a time."""
    stretches: List[Dict[Term, int]] = [{}]
    checkpoints: Dict[Term, int] = {}
    for term in terms:
        stretches[-1].update({each: _bytes(each) for each in _kept_by(term)})
        if term.op == "poptorch" and "recomputation" in term.args[0].args[0].name:
            checkpoints.update({_source(each): _bytes(_source(each)) for each in term.operands})
            stretches.append({})
    if not recomputes:
        return sum({each: size for stretch in stretches for each, size in stretch.items()}.values()), 0
    return sum(checkpoints.values()), max(sum(stretch.values()) for stretch in stretches)


def bound(schedule: Schedule, code: Code, recipe: Optional[Recipe], options: Any) -> Bound:
    found: Bound = defaultdict(Counter)
    by_ipu: List[Tuple[int, List[Term]]] = []
    for block, terms in schedule.stages:
        ipu = 0 if block is None else block.ipu or 0
        by_ipu[-1][1].extend(terms) if by_ipu and by_ipu[-1][0] == ipu else by_ipu.append((ipu, list(terms)))
    is_pipeline = len(by_ipu) > 1 and placement.is_pipelined(options)
    homes: Dict[str, int] = {}
    for position, (ipu, terms) in enumerate(by_ipu):
        for weight in (each for term in terms for each in term.operands if each.op == "weight"):
            (name,) = weight.args
            if name not in homes:
                homes[name] = ipu
                _add_weight(found[ipu], name, weight, recipe)
        products = [] if code.is_whole_step else [term for term in terms if term.op in _PRODUCTS]
        largest = max(map(_bytes, products), default=0)
        each, once = _activations(terms, is_pipeline) if recipe is not None or code.is_whole_step else (0, 0)
        under_way = 2 * (len(by_ipu) - 1 - position) + 1 if is_pipeline else 1
        recomputes_all = bool(options._Popart.options.get("autoRecomputation")) and not is_pipeline
        found[ipu]["activations"] += largest if recomputes_all else max(each * under_way + once, largest)
    if code.is_whole_step:  # its gradients and state are buffers, which no tensor location moves
        return {ipu: {column: sizes[column] for column in _COLUMNS} for ipu, sizes in sorted(found.items())}
    return {ipu: _as_placed(sizes, options) for ipu, sizes in sorted(found.items())}


def _add_weight(sizes: Dict[str, int], name: str, weight: Term, recipe: Optional[Recipe]) -> None:
    sizes[{"_gradients": "gradients", "_state": "optimizer"}.get(name.split(".")[0], "weights")] += _bytes(weight)
    if recipe is not None and weight.has_gradient:
        sizes["gradients"] += min(_bytes(weight), _bytes(weight, recipe.attributes.get("accum_type")))
        sizes["optimizer"] += sum(_bytes(weight, dtype) for dtype in _state_types(recipe, name))


def _as_placed(sizes: Dict[str, int], options: Any) -> Dict[str, int]:
    """The options may keep a kind of tensor off the chip, or share it out among the replicas."""
    placed = {}
    for column, kind in _LOCATIONS.items():
        key = f"location_{kind}"
        settings = getattr(options.TensorLocations, key) if options.TensorLocations.exists(key) else {}
        sharers = options.replication_factor if settings.get("useReplicatedTensorSharding") else 1
        placed[column] = sizes[column] // sharers if settings.get("onChip", 1) else 0
    return placed


def table(found: Bound) -> str:
    rows = [["IPU", *_COLUMNS, "total"]]
    for ipu, sizes in found.items():
        rows.append([str(ipu), *(f"{size / 1e6:,.1f}" for size in (*sizes.values(), sum(sizes.values())))])
    return "\n".join(f"  {ipu:>3}" + "".join(f"{cell:>13}" for cell in cells) for ipu, *cells in rows)


def _remedies(sizes: Dict[str, int], total: int, has_half: bool, is_whole_step: bool) -> str:
    remedies = [f"split the layers over {-(-2 * total // CHIP)} or so IPUs with `lightning_ipu.nn.pipeline`"]
    if not has_half:
        remedies.append("use float16, with `precision='16-true'`")
    if sizes["activations"] > CHIP / 10:
        remedies.append("use a smaller batch with more accumulation")
    if sizes["optimizer"] > CHIP / 10 and not is_whole_step:
        remedies.append("keep the optimizer's state off the chip, with `Options.TensorLocations.setOptimizerLocation`")
    return "; ".join(remedies)


def report(schedule: Schedule, code: Code, program: Program, is_first: bool, step_name: str) -> None:
    options = program.executor.options
    if not placement.is_known_and_resident(schedule.ipus, options):
        return
    found = bound(schedule, code, program.recipe, options)
    totals = {ipu: sum(sizes.values()) for ipu, sizes in found.items()}
    fullest = max(totals, key=totals.__getitem__)
    if is_first or totals[fullest] > CHIP:
        rank_zero_info(f"IPU: a lower bound of the memory for `{step_name}`, in MB. A chip has 900.\n{table(found)}")
    if totals[fullest] > CHIP:
        weights = [each for stage in schedule.stages for term in stage.terms for each in term.operands]
        has_half = any(each.op == "weight" and each.dtype == torch.half for each in weights)
        remedies = _remedies(found[fullest], sum(totals.values()), has_half, code.is_whole_step)
        rank_zero_warn(
            f"`{step_name}` will not fit: IPU {fullest} needs at least {totals[fullest] / 1e6:,.0f} MB, without code"
            f" and exchange, and has 900. What helps: {remedies}."
        )

"""A lower bound of the memory that a program takes on each IPU. It leaves out code, exchange and temporaries."""

import math
from collections import Counter, defaultdict
from itertools import groupby
from typing import Any, Collection, Dict, Iterator, List, Optional, Tuple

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
SHARE_MEMORY = {"detach", "expand", "permute", "reshape", "same"}
_LOCATIONS = dict(zip(_COLUMNS, ("weight", "accumulator", "optimizer", "activation")))

Bound = Dict[int, Dict[str, int]]  #: bytes, by IPU and column


def bytes_of(term: Term, dtype: Optional[torch.dtype] = None) -> int:
    """Returns the bytes of a term on the device, where no element has more than four."""
    return term.size * min(torch.empty(0, dtype=dtype or term.dtype).element_size(), 4)


def _source(term: Term) -> Term:
    """Returns the term whose memory this one shares."""
    while term.op in SHARE_MEMORY:
        term = term.operands[0]
    return term


def _kept_by(term: Term) -> Iterator[Term]:
    """Yields the activations that the term's gradient needs of the forward pass, at the least."""
    if term.op in _KEEP_THEIR_RESULT and term.has_gradient:
        yield term
    if term.op not in _PRODUCTS:
        return
    left, right = term.operands[:2]
    for own, other in ((left, right), (right, left)):
        source = _source(own)
        uncast = _source(source.operands[0]) if source.op == "cast" else source
        if other.has_gradient and uncast.op not in ("weight", "constant"):
            yield source


def _state_types(recipe: Recipe, name: str) -> List[torch.dtype]:
    """Returns the type of each tensor of state that PopART's optimizer keeps for this weight."""
    momentum, _, centred = next(each for (_, names), each in zip(recipe.groups, recipe.switches) if name in names)
    first, second = (recipe.attributes.get(f"{order}_order_momentum_accum_type") for order in ("first", "second"))
    if recipe.kind == "SGD":
        is_apart = momentum and not recipe.attributes.get("use_combined_accum")
        return [recipe.attributes.get("velocity_accum_type") or torch.float] if is_apart else []
    count = 1 + momentum + centred if recipe.kind == "RMSprop" else 2
    return [each or torch.float for each in (first, second, second)[:count]]


def is_checkpoint(term: Term) -> bool:
    """Tells whether the term is one of the step's own calls of ``poptorch.recomputationCheckpoint``."""
    return term.op == "poptorch" and "recomputation" in term.args[0].args[0].name


def _activations(terms: List[Term], recomputes: bool, ours: Collection[Term] = ()) -> Tuple[int, int]:
    """Returns the bytes that each micro-batch under way keeps, and those that only one needs at a time.

    ``ours`` are the checkpoints that our own placement has added.
    """
    stretches: List[Dict[Term, int]] = [{}]
    checkpoints: Dict[Term, int] = {}
    for term in terms:
        stretches[-1].update({each: bytes_of(each) for each in _kept_by(term)})
        if term in ours or is_checkpoint(term):
            kept = map(_source, [term] if term in ours else term.operands)
            checkpoints.update({each: bytes_of(each) for each in kept})
            stretches.append({})
    if not recomputes:
        return sum({each: size for stretch in stretches for each, size in stretch.items()}.values()), 0
    return sum(checkpoints.values()), max(sum(stretch.values()) for stretch in stretches)


def _largest_product(terms: List[Term]) -> int:
    return max((bytes_of(term) for term in terms if term.op in _PRODUCTS), default=0)


def kept_bytes(terms: List[Term], trains: bool, checkpoints: Collection[Term]) -> int:
    """Returns the bytes of activations that these terms need at once, for one micro-batch."""
    return max(sum(_activations(terms, bool(checkpoints), checkpoints)) if trains else 0, _largest_product(terms))


def bound(schedule: Schedule, code: Code, recipe: Optional[Recipe], options: Any) -> Bound:
    """Returns the least number of bytes that a program with this schedule takes, by IPU and kind of tensor."""
    found: Bound = defaultdict(Counter)
    runs = groupby(schedule.stages, lambda stage: stage.ipu)
    by_ipu = [(ipu, [term for stage in stages for term in stage.terms]) for ipu, stages in runs]
    is_pipeline = len(by_ipu) > 1 and placement.is_pipelined(options)
    recomputes = is_pipeline or (recipe is not None and bool(options._Popart.options.get("autoRecomputation")))
    homes: Dict[str, int] = {}
    passing: Dict[int, int] = Counter()  # what an IPU needs only while one of its stages runs
    for position, (ipu, terms) in enumerate(by_ipu):
        under_way = 2 * (len(by_ipu) - 1 - position) + 1 if is_pipeline and recipe is not None else 1
        for weight in dict.fromkeys(each for term in terms for each in term.operands if each.op == "weight"):
            if weight.args[0] not in homes:
                homes[weight.args[0]] = ipu
                add_weight(found[ipu], weight, recipe)
            elif homes[weight.args[0]] != ipu:  # a copy comes with each micro-batch, and its gradient goes back
                found[ipu]["activations"] += bytes_of(weight) * (under_way + weight.has_gradient)
        largest = 0 if code.is_whole_step else _largest_product(terms)
        trains = recipe is not None or code.is_whole_step
        each, once = _activations(terms, recomputes, schedule.checkpoints) if trains else (0, 0)
        if recomputes and not (is_pipeline or each):  # PopART chooses the checkpoints
            once = 0
        found[ipu]["activations"] += each * under_way
        passing[ipu] = max(passing[ipu], once, largest - each * under_way)
    for ipu, size in passing.items():
        found[ipu]["activations"] += size
    shares = shares_on_chip(options, code.is_whole_step)
    return {ipu: {column: int(found[ipu][column] * shares[column]) for column in _COLUMNS} for ipu in sorted(found)}


def add_weight(sizes: Dict[str, int], weight: Term, recipe: Optional[Recipe]) -> None:
    """Adds a weight's bytes to ``sizes``, with the gradient and the state that PopART's update keeps for it."""
    (name,) = weight.args
    sizes[{"_gradients": "gradients", "_state": "optimizer"}.get(name.split(".")[0], "weights")] += bytes_of(weight)
    if recipe is not None and weight.has_gradient:
        sizes["gradients"] += min(bytes_of(weight), bytes_of(weight, recipe.attributes.get("accum_type")))
        sizes["optimizer"] += sum(bytes_of(weight, dtype) for dtype in _state_types(recipe, name))


def shares_on_chip(options: Any, is_whole_step: bool) -> Dict[str, float]:
    """Returns for each kind of tensor the share that a chip holds.

    The options may keep a kind off the chip, or share it out among the replicas.
    """
    if is_whole_step:  # its gradients and state are buffers, which no tensor location moves
        return dict.fromkeys(_COLUMNS, 1.0)
    shares = {}
    for column, kind in _LOCATIONS.items():
        key = f"location_{kind}"
        settings = getattr(options.TensorLocations, key) if options.TensorLocations.exists(key) else {}
        sharers = options.replication_factor if settings.get("useReplicatedTensorSharding") else 1
        shares[column] = 1 / sharers if settings.get("onChip", 1) else 0.0
    return shares


def table(found: Bound) -> str:
    """Returns the bound as a table in MB, with a row for each IPU."""
    rows = [["IPU", *_COLUMNS, "total"]]
    for ipu, sizes in found.items():
        rows.append([str(ipu), *(f"{size / 1e6:,.1f}" for size in (*sizes.values(), sum(sizes.values())))])
    return "\n".join(f"  {ipu:>3}" + "".join(f"{cell:>13}" for cell in cells) for ipu, *cells in rows)


def _remedies(sizes: Dict[str, int], total: int, has_half: bool, is_whole_step: bool) -> str:
    remedies = [f"give each replica {math.ceil(2 * total / CHIP)} or so IPUs, with `IPUStrategy(ipus_per_replica=...)`"]
    if not has_half:
        remedies.append("use float16, with `precision='16-true'`")
    if sizes["activations"] > CHIP / 10:
        remedies.append("use a smaller batch with more accumulation")
    if sizes["optimizer"] > CHIP / 10 and not is_whole_step:
        remedies.append("keep the optimizer's state off the chip, with `IPUStrategy(offload_optimizer_state=True)`")
    return "; ".join(remedies)


def report(schedule: Schedule, code: Code, program: Program, is_first: bool, step_name: str) -> None:
    """Prints the bound of a stage's first program, and warns of any program that cannot fit."""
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

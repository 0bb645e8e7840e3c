"""Computes a large projection and its cross entropy a few rows at a time, so that the logits never exist in full."""

from collections import Counter
from typing import List, Optional, Set

import torch

from ..base.modes import in_plain_torch
from .lower import Lowered
from .terms import Term, Terms, replace

_LOSSES = ("cross_entropy", "nll_loss")
_ON_EACH_ROW = {"add", "cast", "copy", "div", "mul", "sub", "tanh"}
_MOST_CHUNKS = 64


@in_plain_torch
def serialize_losses(variant: Lowered, most_bytes: float, chunk_bytes: float) -> Set[Term]:
    """Cuts into chunks each loss whose logits have more than ``most_bytes`` and no other use.

    It changes the variant in place, and returns the checkpoints around the chunks.
    """
    terms = variant.terms()
    uses = Counter([*(each for term in terms for each in term.operands), *variant.outputs, *variant.stores.values()])
    checkpoints: Set[Term] = set()
    for picked in terms:
        chain = _chain_to_projection(picked)
        if chain is None or any(uses[each] > 1 for each in (picked.operands[0], *chain)):
            continue
        scores = chain[-1]
        size = scores.size * torch.finfo(scores.dtype).bits // 8
        if size > most_bytes:
            rows = max(int(scores.shape[0] * chunk_bytes / size), -(-scores.shape[0] // _MOST_CHUNKS))
            replace(picked, _in_chunks(picked, chain, rows, checkpoints), variant.terms())
    return checkpoints


def _chain_to_projection(picked: Term) -> Optional[List[Term]]:
    """Returns the terms from the product up to the log-softmax, if ``picked`` takes a loss's score from each row.

    Returns ``None`` for any other term, and if something in between mixes the rows.
    """
    if picked.op != "index_select" or picked.call is None or picked.call.name not in _LOSSES:
        return None
    flat = picked.operands[0]
    scores = flat.operands[0] if flat.op == "reshape" else flat
    if scores.op != "log_softmax" or scores.shape[:-1] != picked.shape:
        return None
    chain = [scores, scores.operands[0]]
    while chain[-1].op != "matmul":
        term = chain[-1]
        if not term.operands or term.operands[0].shape[-1:] != term.shape[-1:]:
            return None
        source, *others = term.operands
        is_alike_for_all_rows = source.shape == term.shape and all(len(each.shape) <= 1 for each in others)
        if not (term.op in ("reshape", "slice") or (term.op in _ON_EACH_ROW and is_alike_for_all_rows)):
            return None
        chain.append(source)
    return chain[::-1] if len(chain[-1].operands[1].shape) == 2 else None


def _in_chunks(picked: Term, chain: List[Term], chunk_rows: int, checkpoints: Set[Term]) -> Term:
    """Returns a term with the value of ``picked`` that is computed in chunks, and adds to ``checkpoints``."""
    terms = Terms()
    terms.place, terms.line, terms.call = picked.place, picked.line, picked.call  # type: ignore[assignment]
    product, *steps, scores = chain
    places = picked.operands[1]  # of the picked scores, among all of them in one row
    hidden, weight = product.operands
    for step in steps:  # what selects and arranges rows of the logits does so with the hidden rows instead
        shape = (*step.shape[:-1], hidden.shape[-1])
        if step.op == "reshape":
            hidden = terms.reshape(hidden, shape)
        elif step.op == "slice":
            hidden = terms.make("slice", [hidden, *step.args[1:]], shape, hidden.dtype)
    count, classes = scores.shape
    parts = []
    for start in range(0, count, chunk_rows):
        rows = range(start, min(start + chunk_rows, count))
        shape = len(rows), classes
        logits = terms.make("matmul", [terms.slice(hidden, 0, rows), weight], shape, product.dtype)
        for step in (each for each in (*steps, scores) if each.op not in ("reshape", "slice")):
            logits = terms.make(step.op, [logits, *step.args[1:]], shape, step.dtype)
        first = terms.constant(torch.tensor(start * classes, dtype=places.dtype))
        own = terms.make("sub", [terms.slice(places, 0, rows), first], [len(rows)], places.dtype)
        parts.append(
            terms.make("index_select", [terms.reshape(logits, [logits.size]), 0, own], own.shape, picked.dtype)
        )
    checkpoints.update(each for each in (hidden, *parts) if each.has_gradient)
    return terms.cat(parts, 0)

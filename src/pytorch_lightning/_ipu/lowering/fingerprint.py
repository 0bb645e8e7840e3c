"""Tells programs apart that PopART's executable cache takes for the same: its key lacks the values of constants."""

import hashlib
from typing import Any, Sequence

from torch import Tensor

from ..base.calls import find
from ..base.modes import in_plain_torch
from .lower import Lowered


@in_plain_torch
def fingerprint(variants: Sequence[Lowered], *settings: Any) -> str:
    """Covers each constant and each number, with its place. ``settings`` are compiled in too."""
    digest = hashlib.sha256(repr(settings).encode())
    for variant in variants:
        terms = variant.terms()
        places = {term: place for place, term in enumerate(terms)}
        for term in terms:
            operands = [places[each] for each in term.operands]
            arguments = term.args[0].args[0].arguments if term.op == "poptorch" else term.args
            digest.update(repr((term.op, term.shape, term.dtype, operands, find(arguments, (int, float)))).encode())
            for constant in find(arguments, Tensor):
                digest.update(constant.detach().double().numpy().tobytes())
    return digest.hexdigest()[:16]

"""Tells programs apart that PopART's executable cache takes for the same: its key lacks the values of constants."""

import hashlib
from typing import Any, Sequence

from torch import Tensor

from ..base.calls import find
from ..base.modes import in_plain_torch
from .lower import Lowered


@in_plain_torch
def fingerprint(variants: Sequence[Lowered], *settings: Any) -> str:
    """Returns a hash of the terms, with every constant and number in them, and of the compiled-in ``settings``."""
    digest = hashlib.sha256(repr(settings).encode())
    for variant in variants:
        terms = variant.terms()
        positions = {term: position for position, term in enumerate(terms)}
        for term in terms:
            operands = [positions[each] for each in term.operands]
            arguments = term.args
            if term.op == "poptorch":  # its constants are in the graph's call, which the first argument has bound
                (call,) = term.args[0].args
                arguments = call.arguments
            digest.update(repr((term.op, term.shape, term.dtype, operands, find(arguments, (int, float)))).encode())
            for constant in find(arguments, Tensor):
                digest.update(constant.detach().double().numpy().tobytes())
    return digest.hexdigest()[:16]

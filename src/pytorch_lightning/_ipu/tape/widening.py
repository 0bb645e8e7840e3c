"""Computes float16 operators on the host in float32, which is called *widening*.

torch 2.0 lacks most operators for float16 on the CPU, and later versions are slow.
"""

from functools import lru_cache
from typing import Any, Dict, Set, Tuple

import torch
from torch import Tensor

from ..base.calls import Arguments, Keywords, map_tensors, tensors_in, written_by
from ..base.private import DispatchMode, schema_of

_SLOW = {"addmm", "baddbmm", "bmm", "convolution", "convolution_backward", "mm", "mkldnn_rnn_layer"}
#: torch 2.0 keeps their sum or their count in float16.
_INEXACT = {"linalg_vector_norm", "mean", "norm"}
#: The operators that torch has said it lacks for float16. Its error takes a thousand times as long as a small operator.
_MISSING: Set[Any] = set()


@lru_cache(maxsize=None)
def _is_always_widened(op: Any) -> bool:
    return schema_of(op).name[len("aten::") :] in _SLOW | _INEXACT


def run_operator(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Runs an ATen operator, widened if it has to be, and returns its result."""
    return run_and_tell(op, args, kwargs)[0]


def run_and_tell(op: Any, args: Arguments, kwargs: Keywords) -> Tuple[Any, bool]:
    """Returns the operator's result, and whether it had to be widened."""
    if (op in _MISSING or _is_always_widened(op)) and _has_half(args, kwargs):
        return _widened(op, args, kwargs), True
    try:
        return op(*args, **kwargs), False
    except RuntimeError as error:
        wrapped = _with_wrapped_numbers(op, args)
        if any(new is not old for new, old in zip(wrapped, args)):
            return run_operator(op, wrapped, kwargs), True
        if not _has_half(args, kwargs):
            raise
        if "not implemented for 'Half'" in str(error):
            _MISSING.add(op)
    return _widened(op, args, kwargs), True


def _with_wrapped_numbers(op: Any, args: Arguments) -> Arguments:
    """Returns the arguments with a tensor for each number where the operator declares a tensor.

    torch hands a dispatch mode the number that it has made a tensor of, and not every operator takes that back.
    """
    tensors = tensors_in(args)

    def wrapped(number: Any) -> Tensor:
        exact = torch.tensor(number, dtype=torch.double if type(number) is float else None)
        return exact.to(torch.result_type(tensors[0], number))

    return tuple(
        wrapped(each) if tensors and type(each) in (bool, int, float) and str(declared.type) == "Tensor" else each
        for declared, each in zip(schema_of(op).arguments, args)
    )


def _has_half(args: Arguments, kwargs: Keywords) -> bool:
    return kwargs.get("dtype") == torch.half or any(each.dtype == torch.half for each in tensors_in((args, kwargs)))


def _widened(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Runs the operator in float32, and gives its results and its writes float16 again."""
    wide: Dict[int, Tensor] = {
        id(each): each.float() for each in tensors_in((args, kwargs)) if each.dtype == torch.half
    }
    wide_args, wide_kwargs = map_tensors((args, kwargs), lambda tensor: wide.get(id(tensor), tensor))
    wide_args = tuple(torch.float if each is torch.half else each for each in wide_args)
    if kwargs.get("dtype") == torch.half:
        wide_kwargs["dtype"] = torch.float
    result = op(*wide_args, **wide_kwargs)
    originals = {
        id(wide[id(each)]): each.copy_(wide[id(each)]) for each in written_by(op, args, kwargs) if id(each) in wide
    }

    def narrowed(tensor: Tensor) -> Tensor:
        return originals.get(id(tensor), tensor.half() if tensor.dtype == torch.float else tensor)

    return map_tensors(result, narrowed)


class Widening(DispatchMode):
    """A dispatch mode that widens each operator that needs it."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run_operator(op, args, kwargs or {})

"""Rewrites the elementwise operators, and has the helpers for types that all rewrites use.

PopTorch promotes no types, keeps integers integers, and takes no Python bool.
"""

import math
from functools import partial, reduce
from typing import Any, Callable, List, Optional, Tuple

import torch
from torch import Tensor

from ..base.private import no_dispatch
from . import core
from .builder import REWRITES, current, emit, has_gradient, is_constant, may_be_nan, rewrite
from .terms import Unsupported

#: The device computes with these types only after a cast to int32.
_NARROW = (torch.int8, torch.uint8, torch.int16, torch.bool)
#: These functions of one operand give an integer for an integer.
_OF_INTEGERS_TOO = {"abs", "neg", "relu", "sign"}


def broadcast(*operands: Any) -> List[int]:
    """Returns the shape to which the tensors among the operands broadcast."""
    shapes = [each.shape for each in operands if isinstance(each, Tensor)]
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes))
    return [next((size for size in column if size != 1), 1) for column in columns]


def promoted(first: Any, second: Any) -> torch.dtype:
    """Returns the type that torch gives the result of two operands, each a tensor or a Python number."""
    with no_dispatch():
        return torch.result_type(first, second)


def as_tensor(operand: Any, dtype: torch.dtype) -> Tensor:
    """Returns a tensor or a Python number as a tensor of the type. A finite number is clamped to a float's range."""
    if isinstance(operand, Tensor):
        return cast(operand, dtype)
    if isinstance(operand, complex):
        raise Unsupported("An IPU has no complex numbers. Keep the real and the imaginary part in two tensors.")
    if dtype.is_floating_point and math.isfinite(operand):  # as from a mask that was meant for a wider type
        operand = max(torch.finfo(dtype).min, min(operand, torch.finfo(dtype).max))
    return torch.full((), operand, dtype=dtype)


def with_ends_of_float16(tensor: Tensor) -> Tensor:
    """Returns the tensor with float16's lowest and largest value in place of those of its own type.

    Masks use these values, which a plain cast would turn into infinities.
    """
    if tensor.dtype == torch.half:
        return tensor
    is_end = tensor.isfinite() & (tensor.abs() >= torch.finfo(tensor.dtype).max / 2)
    return torch.where(is_end, tensor.sign() * torch.finfo(torch.half).max, tensor)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the tensor in the given type. That may be the tensor itself."""
    if dtype == torch.half and tensor.is_floating_point() and is_constant(tensor):
        return with_ends_of_float16(tensor).to(dtype)
    if tensor.dtype == dtype or is_constant(tensor):
        return tensor.to(dtype)
    return tensor != 0 if dtype == torch.bool else emit("cast", [tensor, dtype], tensor.shape, dtype)


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts a tensor, and rounds it as torch would if the type is bfloat16.

    The device holds bfloat16 in float32. Veltkamp's splitting keeps the 8 leading bits.
    """
    if dtype != torch.bfloat16 or is_constant(tensor):
        return cast(tensor, dtype)
    wide = cast(tensor, torch.float)
    large = wide.detach() * (2**16 + 1)
    error = large - (large - wide.detach()) - wide.detach()
    return cast(wide + torch.where(error.isnan(), 0, error), dtype)


def real(tensor: Tensor) -> Tensor:
    """Returns a floating-point tensor as it is, and any other in float32."""
    return tensor if tensor.is_floating_point() else cast(tensor, torch.float)


def widened(tensor: Tensor) -> Tensor:
    """Returns a float16 tensor in float32, and any other as it is.

    Use it before summing many elements: PopART keeps a sum, and the count of a mean, in the operand's type.
    """
    return cast(tensor, torch.float) if tensor.dtype == torch.half else tensor


def copy_of(tensor: Tensor) -> Tensor:
    """Returns a tensor with the same values and a storage of its own. The device copies nothing for that."""
    return tensor.clone() if is_constant(tensor) else current().tensor(current().term(tensor))


@rewrite("clone view_copy alias_copy lift_fresh_copy _conj conj_physical _conj_physical")
def _clone(tensor: Tensor, *size: Any, **_: Any) -> Tensor:
    return copy_of(tensor).view(*size) if size else copy_of(tensor)


@rewrite("view")
def _view(tensor: Tensor, size: Any) -> Any:
    """Returns a view, or a copy if the strides allow none. The builder's strides are not always those of the step."""
    try:
        with no_dispatch():
            return tensor.view(size)
    except RuntimeError:
        return copy_of(tensor).view(size)


@rewrite("_to_copy")
def _to_copy(tensor: Tensor, dtype: Optional[torch.dtype] = None, **_: Any) -> Tensor:
    return copy_of(cast(tensor, dtype or tensor.dtype))


@rewrite("detach")
def _detach(tensor: Tensor) -> Any:
    return current().tensor(current().terms.detach(current().term(tensor))) if has_gradient(tensor) else NotImplemented


@rewrite("copy_ fill_")
def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    source = as_tensor(source, target.dtype)
    extra_dims = max(source.dim() - target.dim(), 0)  # torch allows leading dimensions of size one
    return current().write(target, source.reshape(source.shape[extra_dims:]).expand(target.shape))


@rewrite("zero_")
def _zero(target: Tensor) -> Tensor:
    return target.fill_(0)


def _unary(name: str, tensor: Tensor, decimals: int = 0) -> Tensor:
    """Lowers a function of ``core.UNARY`` for an operand of any type. Only ``round`` takes ``decimals``."""
    if decimals:
        return (tensor * 10.0**decimals).round() / 10.0**decimals
    if name == "round":  # Poplar rounds halves away from zero
        nearest = emit("round", [tensor], tensor.shape, tensor.dtype) if tensor.is_floating_point() else copy_of(tensor)
        return torch.where((nearest - tensor).abs() == 0.5, (tensor / 2 + 0.5).floor() * 2, nearest).to(tensor.dtype)
    if not tensor.is_floating_point() and name in ("ceil", "floor"):
        return copy_of(tensor)
    if not tensor.is_floating_point() and name in _OF_INTEGERS_TOO:
        wide = cast(tensor, torch.int) if tensor.dtype in _NARROW else tensor
        if name == "sign":
            return cast(cast(wide > 0, wide.dtype) - cast(wide < 0, wide.dtype), tensor.dtype)
        return cast(wide.clamp(min=0) if name == "relu" else emit(name, [wide], wide.shape, wide.dtype), tensor.dtype)
    if tensor.dtype == torch.half and current().term(tensor).is_folded:  # by the CPU, which lacks float16 kernels
        return cast(_unary(name, widened(tensor)), torch.half)
    return emit(name, [real(tensor)], tensor.shape, real(tensor).dtype)


REWRITES.update({name: partial(_unary, name) for name in core.UNARY})


def _fits_half(operand: Any) -> bool:
    """Tells whether an operand is a tensor, or a number that neither overflows nor underflows in float16."""
    if isinstance(operand, Tensor):
        return True
    is_ordinary = 0 < abs(operand) < math.inf  # float16 has zero, the infinities and NaN too
    return not is_ordinary or 6e-5 < abs(operand) < 65504


def _aligned(first: Any, second: Any, dtype: torch.dtype) -> Tuple[Tensor, Tensor]:
    """Returns both operands as tensors of the type in which the device computes a result of ``dtype``.

    That is float32 for float16 if a Python number or a scalar needs it, since torch takes those at their own precision.
    """
    has_wide_scalar = any(
        isinstance(each, Tensor) and not each.dim() and each.dtype != dtype for each in (first, second)
    )
    if dtype == torch.half and (has_wide_scalar or not (_fits_half(first) and _fits_half(second))):
        dtype = torch.float
    dtype = torch.int if dtype in _NARROW else dtype
    return as_tensor(first, dtype), as_tensor(second, dtype)


def binary(name: str, first: Any, second: Any, dtype: Optional[torch.dtype] = None) -> Tensor:
    """Emits an operator of the core on two operands, after promoting them as torch does, or to ``dtype``."""
    dtype = dtype or promoted(first, second)
    first, second = _aligned(first, second, dtype)
    if name in core.COMPARISONS:
        return emit(name, [first, second], broadcast(first, second), torch.bool)
    return cast(emit(name, [first, second], broadcast(first, second), first.dtype), dtype)


REWRITES.update({name: partial(binary, name) for name in (*core.COMPARISONS, "mul")})


@rewrite("add")
def _add(first: Tensor, second: Any, alpha: Any = 1) -> Tensor:
    return binary("add", first, second if alpha == 1 else second * alpha)


@rewrite("sub")
def _sub(first: Tensor, second: Any, alpha: Any = 1) -> Tensor:
    return binary("sub", first, second if alpha == 1 else second * alpha)


@rewrite("rsub")
def _rsub(first: Tensor, second: Any, alpha: Any = 1) -> Tensor:
    return binary("sub", second, first if alpha == 1 else first * alpha)


@rewrite("div")
def _div(first: Any, second: Any, rounding_mode: Optional[str] = None) -> Tensor:
    dtype = promoted(first, second)
    if dtype.is_floating_point or rounding_mode is None:
        if rounding_mode == "floor":  # as torch does it, since the rounded quotient may be a whole number too early
            return ((first - torch.remainder(first, second)) / second).round().detach()
        quotient = binary("div", first, second, dtype if dtype.is_floating_point else torch.float)
        return quotient if rounding_mode is None else quotient.trunc()
    if rounding_mode == "floor":
        first = first - torch.remainder(first, second)
    return binary("div_integers", first, second)


@rewrite("floor_divide")
def _floor_divide(first: Any, second: Any) -> Tensor:
    return _div(first, second, "floor")


@rewrite("trunc")
def _trunc(tensor: Tensor) -> Tensor:
    return torch.where(tensor < 0, tensor.ceil(), tensor.floor())


@rewrite("fmod")
def _fmod(first: Any, second: Any) -> Tensor:
    if not promoted(first, second).is_floating_point:
        return first - binary("div_integers", first, second) * second
    rest = binary("fmod", first, second)
    if not has_gradient(first, second):
        return rest
    # The core's `fmod` has no gradient, so an equal expression provides it.
    slope = first - ((first - rest) / second).round() * second
    return rest + (slope - slope.detach())


@rewrite("remainder")
def _remainder(first: Any, second: Any) -> Tensor:
    rest, divisor = _fmod(first, second), as_tensor(second, promoted(first, second))
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


@rewrite("pow")
def _pow(base: Any, exponent: Any) -> Tensor:
    dtype = promoted(base, exponent)
    if not isinstance(exponent, Tensor):
        if exponent == 0:
            return torch.ones_like(base, dtype=dtype)
        if exponent in (1, 2, 3) or not dtype.is_floating_point:
            return copy_of(reduce(torch.mul, [cast(base, dtype)] * int(exponent)))
    if not dtype.is_floating_point:
        return cast(binary("pow", base, exponent, torch.float).round(), dtype)
    base, exponent = as_tensor(base, dtype), as_tensor(exponent, dtype)
    if has_gradient(exponent):  # its gradient has the logarithm of the base
        is_zero = base == 0
        detached = binary("pow", base.detach(), exponent.detach())
        return torch.where(is_zero, detached, binary("pow", torch.where(is_zero, 1, base), exponent))
    return binary("pow", base, exponent)


@rewrite("where")
def where(condition: Tensor, first: Any = None, second: Any = None) -> Any:
    if first is None:
        return NotImplemented
    dtype = promoted(first, second)
    wide = torch.int if dtype in _NARROW else dtype
    operands = cast(condition, torch.bool), as_tensor(first, wide), as_tensor(second, wide)
    shape = broadcast(*operands)
    return cast(emit("where", operands, shape, wide), dtype)


@rewrite("masked_fill")
def _masked_fill(tensor: Tensor, mask: Tensor, value: Any) -> Tensor:
    return where(mask, as_tensor(value, tensor.dtype), tensor)


def _extreme(name: str, is_beyond: Callable, first: Tensor, second: Tensor) -> Tensor:
    """Returns the elementwise maximum or minimum. At a tie each operand gets half of the gradient, as in torch."""
    if not has_gradient(first, second):
        return binary(name, first, second)
    return where(is_beyond(first, second), first, where(is_beyond(second, first), second, first / 2 + second / 2))


REWRITES.update(maximum=partial(_extreme, "maximum", torch.gt), minimum=partial(_extreme, "minimum", torch.lt))


@rewrite("clamp clamp_min")
def _clamp(tensor: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if has_gradient(tensor) and may_be_nan(tensor, min, max):  # torch gives a NaN no gradient
        for bound, is_within in ((min, torch.ge), (max, torch.le)):
            if bound is not None:
                tensor = where(is_within(tensor, bound), tensor, where(tensor.isnan(), tensor.detach(), bound))
        return tensor
    tensor = tensor if min is None else where(tensor < min, min, tensor)
    return tensor if max is None else where(tensor > max, max, tensor)


@rewrite("clamp_max")
def _clamp_max(tensor: Tensor, max: Any) -> Tensor:
    return _clamp(tensor, None, max)


def _logical(name: str, first: Tensor, second: Any) -> Tensor:
    first, second = cast(first, torch.bool), as_tensor(second, torch.bool)
    if name == "xor":
        return first != second
    return emit(f"logical_{name}", [first, second], broadcast(first, second), torch.bool)


def _bitwise(name: str, first: Any, second: Any) -> Tensor:
    if promoted(first, second) == torch.bool:
        return _logical(name, as_tensor(first, torch.bool), second)
    return binary(f"bitwise_{name}", first, second)


for _name in ("and", "or", "xor"):
    REWRITES.update({f"logical_{_name}": partial(_logical, _name), f"bitwise_{_name}": partial(_bitwise, _name)})


@rewrite("logical_not")
def _logical_not(tensor: Tensor) -> Tensor:
    return emit("logical_not", [cast(tensor, torch.bool)], tensor.shape, torch.bool)


@rewrite("bitwise_not")
def _bitwise_not(tensor: Tensor) -> Tensor:
    return _logical_not(tensor) if tensor.dtype == torch.bool else -tensor - 1


@rewrite("isnan")
def _isnan(tensor: Tensor) -> Tensor:
    return emit("isnan", [real(tensor)], tensor.shape, torch.bool)


@rewrite("isinf")
def _isinf(tensor: Tensor) -> Tensor:
    return real(tensor).abs() == math.inf


@rewrite("atan2")
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = real(y), real(x)
    is_steep = y.abs() > x.abs()
    side = where(y < 0, -math.pi, math.pi)
    angle = (where(is_steep, x, y) / where(is_steep, y, where(x == 0, 1, x))).atan()
    return where(is_steep, side / 2 - angle, where(x < 0, angle + side, angle)).to(promoted(y, x))


def _logaddexp(base: float, first: Tensor, second: Tensor) -> Tensor:
    shift = torch.maximum(first.detach(), second.detach())
    shift = where(shift.isinf(), 0, shift)
    scale = math.log(base)
    return (((first - shift) * scale).exp() + ((second - shift) * scale).exp()).log() / scale + shift


REWRITES.update(
    addcdiv=lambda tensor, first, second, value=1: tensor + value * first / second,
    addcmul=lambda tensor, first, second, value=1: tensor + value * first * second,
    angle=lambda tensor: torch.where(tensor < 0, math.pi, real(tensor) * 0),
    exp2=lambda tensor: (tensor * math.log(2)).exp(),
    fmax=lambda first, second: where((first >= second) | second.isnan(), first, second),
    fmin=lambda first, second: where((first <= second) | second.isnan(), first, second),
    frac=lambda tensor: tensor - tensor.trunc(),
    hypot=lambda first, second: (first * first + second * second).sqrt(),
    lerp=lambda start, end, weight: start + weight * (end - start),
    log10=lambda tensor: tensor.log() / math.log(10),
    log2=lambda tensor: tensor.log() / math.log(2),
    logaddexp=partial(_logaddexp, math.e),
    logaddexp2=partial(_logaddexp, 2),
    sgn=torch.sign,
    signbit=lambda tensor: (tensor < 0) | (real(tensor).detach().reciprocal() < 0),
)


@rewrite("xlogy")
def _xlogy(first: Any, second: Any) -> Tensor:
    dtype = promoted(first, second) if promoted(first, second).is_floating_point else torch.float
    first, second = as_tensor(first, dtype), as_tensor(second, dtype)
    return first * where((first == 0) & (second <= 0), 1, second).log()

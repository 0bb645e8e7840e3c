"""Rewrites the gamma, error and Bessel functions that distributions need.

They are computed by their textbook series, to float32's precision.
"""

import math
from functools import partial
from typing import Callable

import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from .builder import REWRITES, rewrite
from .pointwise import cast, real

_SHIFT = 6  # arguments are raised by this much, from where the asymptotic series are exact enough
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30}
_FRACTION_TERMS = 16  # the depth of the continued fraction for `erfc`
_NEWTON_STEPS = 5
_NODES = 32  # the points at which a Bessel function's integrand is sampled


def _in_float32(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wraps a function so that it computes in float32, and returns the floating-point type of its operand."""
    return lambda tensor: cast(function(cast(tensor, torch.float)), real(tensor).dtype)


def _angle(tensor: Tensor) -> Tensor:
    """Returns the angle in the reflection formula for negative arguments, and a harmless one for the others."""
    return torch.where(tensor < 0, tensor - tensor.round(), 0.5) * math.pi


def _log_gamma(tensor: Tensor) -> Tensor:
    """Returns the logarithm of the gamma function's magnitude, by Stirling's series at a shifted argument."""
    positive = torch.where(tensor < 0, 1 - tensor, tensor)
    large = positive + _SHIFT
    series = sum(number / (order * (order - 1)) * large ** (1 - order) for order, number in _BERNOULLI.items())
    # The logarithms of the shift's factors are taken relative to `large`, which keeps the terms small.
    shift = sum(((positive + step) / large).log() for step in range(_SHIFT))
    result = (positive - 0.5) * large.log() - large + 0.5 * math.log(2 * math.pi) + series - shift
    result = torch.where(positive == math.inf, math.inf, result)
    return torch.where(tensor < 0, math.log(math.pi) - _angle(tensor).sin().abs().log() - result, result)


def _polygamma(order: int, tensor: Tensor) -> Tensor:
    """Returns the derivative of the given order of the digamma function, by its series at a shifted argument."""
    positive = torch.where(tensor < 0, 1 - tensor, tensor)
    inverse = (positive + _SHIFT).reciprocal()
    total = math.factorial(order - 1) * inverse**order if order else inverse.log()
    total = total + math.factorial(order) * (inverse ** (order + 1) / 2)
    for power, number in _BERNOULLI.items():
        total = total + number * math.factorial(power + order - 1) / math.factorial(power) * inverse ** (power + order)
    total = total + math.factorial(order) * sum((positive + step).reciprocal() ** (order + 1) for step in range(_SHIFT))
    derivative = Polynomial([0, math.pi])  # of pi * cot(pi * x), as a polynomial in the cotangent
    for _ in range(order):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    cotangent = _angle(tensor).cos() / _angle(tensor).sin()
    reflection = torch.zeros(())
    for coefficient in derivative.coef[::-1]:
        reflection = reflection * cotangent + float(coefficient)
    return torch.where(tensor < 0, -total - reflection, total if order % 2 else -total)


def _scaled_erfc(tensor: Tensor) -> Tensor:
    """Returns ``exp(x²) * erfc(x)``. In the tail it comes from Laplace's continued fraction."""
    near, far = torch.where(tensor < 2, tensor, 0), torch.where(tensor < 2, 2, tensor)
    fraction = far
    for term in range(_FRACTION_TERMS, 0, -1):
        fraction = far + term / 2 / fraction
    return torch.where(tensor < 2, (near * near).exp() * (1 - near.erf()), 1 / math.sqrt(math.pi) / fraction)


def _erfc(tensor: Tensor) -> Tensor:
    """Returns ``1 - erf(x)``, which keeps its digits in the tail, where that difference would be zero."""
    far = torch.where(tensor < 2, 2, tensor)
    return torch.where(tensor < 2, 1 - tensor.erf(), _scaled_erfc(far) * (-far * far).exp())


def _inverse_erfc(log_value: Tensor) -> Tensor:
    """Returns the ``x`` for which ``log(erfc(x))`` is ``log_value``, by Newton's method.

    Only the last step of the method needs a gradient.
    """
    target = torch.where(log_value.isinf(), 0, log_value)
    guess = (-target).sqrt()
    for _ in range(_NEWTON_STEPS):
        guess = guess.detach()
        scaled = _scaled_erfc(guess)
        guess = guess + (scaled.log() - guess * guess - target) * scaled * (math.sqrt(math.pi) / 2)
    return torch.where(log_value.isinf(), math.inf, guess)


def _inverse_erf(tensor: Tensor) -> Tensor:
    side = torch.where(tensor < 0, -1, 1)
    return side * _inverse_erfc((-side * tensor).log1p())


def _normal_quantile(tensor: Tensor) -> Tensor:
    tail = torch.where(tensor < 0.5, tensor, 1 - tensor)
    return torch.where(tensor < 0.5, -math.sqrt(2), math.sqrt(2)) * _inverse_erfc((2 * tail).log())


def _log_normal_cdf(tensor: Tensor) -> Tensor:
    distance = torch.where(tensor < 0, -tensor, tensor) / math.sqrt(2)
    log_tail = (_scaled_erfc(distance) / 2).log() - distance * distance
    return torch.where(tensor < 0, log_tail, (-log_tail.exp()).log1p())


def _scaled_bessel(order: int, tensor: Tensor) -> Tensor:
    """Returns ``exp(-|x|) * I(x)``, where ``I`` is the modified Bessel function of the order 0 or 1.

    Near zero that is the mean of its integrand over a half turn, and far out it is the asymptotic series.
    """
    size = tensor.abs()
    angles = (torch.arange(_NODES) + 0.5) * (math.pi / _NODES)
    near = ((tensor.unsqueeze(-1) * angles.cos() - size.unsqueeze(-1)).exp() * (order * angles).cos()).mean(-1)
    far = size.clamp(min=_NODES)
    term, series = torch.ones(()), torch.ones(())
    for count in range(1, 4):
        term = term * ((2 * count - 1) ** 2 - 4 * order**2) / (8 * count * far)
        series = series + term
    return torch.where(size < _NODES, near, series * (2 * math.pi * far).rsqrt() * (tensor.sign() if order else 1))


def _bessel(order: int, tensor: Tensor) -> Tensor:
    return _scaled_bessel(order, tensor) * tensor.abs().exp()


for _order, _name in enumerate(("i0", "special_i1")):
    REWRITES[_name] = REWRITES[f"special_modified_bessel_i{_order}"] = _in_float32(partial(_bessel, _order))
    REWRITES[f"special_i{_order}e"] = _in_float32(partial(_scaled_bessel, _order))


@rewrite("mvlgamma")
def _multivariate_log_gamma(tensor: Tensor, dims: int) -> Tensor:
    constant = dims * (dims - 1) / 4 * math.log(math.pi)
    return (real(tensor).unsqueeze(-1) - torch.arange(dims) / 2).lgamma().sum(-1) + constant


REWRITES.update(
    deg2rad=lambda tensor: real(tensor) * (math.pi / 180),
    rad2deg=lambda tensor: real(tensor) * (180 / math.pi),
    digamma=_in_float32(lambda tensor: _polygamma(0, tensor)),
    erfc=_in_float32(_erfc),
    erfinv=_in_float32(_inverse_erf),
    lgamma=_in_float32(_log_gamma),
    polygamma=lambda order, tensor: _in_float32(lambda wide: _polygamma(order, wide))(tensor),
    special_erfcx=_in_float32(_scaled_erfc),
    special_log_ndtr=_in_float32(_log_normal_cdf),
    special_ndtri=_in_float32(_normal_quantile),
)

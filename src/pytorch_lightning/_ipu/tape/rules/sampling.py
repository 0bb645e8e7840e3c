"""Rules for random numbers. They come from the host, as on the CPU. Only dropout draws on the device."""

from typing import Any

import torch
from torch import Tensor

from ...base.calls import Arguments, Keywords
from ..protocol import RecorderProtocol
from .registry import decomposition, rule


@rule("bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_")
def _draw_in_place(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Draws into a host tensor with the target's layout, and copies that into the target."""
    target = args[0]
    if recorder.uses_device(args[1:]):
        chances = recorder.call(Tensor.expand, args[1], target.shape)
        return recorder.call(Tensor.copy_, target, recorder.call(torch.bernoulli, chances, **kwargs))
    form = recorder.tracker.value(target).form
    blank = torch.empty_strided(form.shape, form.stride, dtype=form.dtype, device="cpu")
    return recorder.call(Tensor.copy_, target, func(blank, *args[1:], **kwargs))


@decomposition("bernoulli")
def _bernoulli(input: Tensor, p: Any = None, *, generator: Any = None) -> Tensor:
    if p is not None:
        return torch.empty_like(input).bernoulli_(p, generator=generator)
    return (torch.rand(input.shape, generator=generator) < input).to(input.dtype)


@decomposition("normal")
def _normal(mean: Any, std: Any = 1.0, *, generator: Any = None) -> Tensor:
    shape = torch.broadcast_shapes(*(each.shape for each in (mean, std) if isinstance(each, Tensor)))
    with torch.no_grad():
        return torch.randn(shape, generator=generator) * std + mean


@decomposition("multinomial")
def _multinomial(input: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None) -> Any:
    """Samples as torch does without replacement: the largest quotients of chance and exponential noise win."""
    if replacement and num_samples > 1:
        return NotImplemented
    races = input.detach().float() / torch.empty_like(input, dtype=torch.float).exponential_(generator=generator)
    return races.argmax(-1, keepdim=True) if num_samples == 1 else races.topk(num_samples).indices


@rule("gumbel_softmax")
def _gumbel_softmax(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    return recorder.step_into(func, args, kwargs)

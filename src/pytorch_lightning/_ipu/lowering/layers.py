"""Convolutions, paddings and batch norm, in the forms that PopART takes."""

from typing import Any, Callable, List, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .calls import Arguments, Keywords, map_tensors


def convolution(func: Callable, args: Arguments, kwargs: Keywords) -> Tensor:
    """PopTorch casts the weight to the input's type, but refuses a bias of another type, and ``"valid"``."""
    dtype = (args[0] if args else kwargs["input"]).dtype
    args, kwargs = map_tensors((args, kwargs), lambda tensor: tensor.to(dtype))

    def explicit(setting: Any) -> Any:
        return 0 if isinstance(setting, str) and setting == "valid" else setting

    return func(*map(explicit, args), **{key: explicit(value) for key, value in kwargs.items()})


def pad(func: Callable, args: Arguments, kwargs: Keywords) -> Tensor:
    """torch pads in a circle by writing into slices, and PopART has no gradient for the other two modes."""
    given = {"mode": "constant", **dict(zip(("input", "pad", "mode"), args)), **kwargs}
    tensor, widths, mode = given["input"], given["pad"], given["mode"]
    if mode == "constant":
        return func(*args, **kwargs)
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2]), start=1):
        dim = tensor.dim() - back
        size = tensor.shape[dim]
        start, stop = max(-before, 0), size - max(-after, 0)
        parts: List[Tensor] = [tensor.narrow(dim, start, stop - start)]
        source = parts[0] if mode == "circular" else tensor  # only then does torch crop before it pads
        if before > 0:
            parts.insert(0, _margin(source, dim, before, mode, at_start=True))
        if after > 0:
            parts.append(_margin(source, dim, after, mode, at_start=False))
        tensor = torch.cat(parts, dim)
    return tensor


def _margin(tensor: Tensor, dim: int, width: int, mode: str, at_start: bool) -> Tensor:
    size = tensor.shape[dim]
    if mode == "circular":
        return tensor.narrow(dim, size - width if at_start else 0, width)
    if mode == "reflect":
        return tensor.narrow(dim, 1 if at_start else size - 1 - width, width).flip(dim)
    return torch.cat([tensor.narrow(dim, 0 if at_start else size - 1, 1)] * width, dim)


def normalized_with_running_statistics(given: Keywords) -> Tensor:
    """PopART has no gradient for a batch norm in evaluation mode."""
    tensor = given["input"]
    scale = (given["running_var"].float() + given["eps"]).rsqrt()
    scale = scale if given["weight"] is None else scale * given["weight"].float()
    shift = -given["running_mean"].float() * scale
    shift = shift if given["bias"] is None else shift + given["bias"].float()
    shape = [-1, *[1] * (tensor.dim() - 2)]
    return tensor * scale.to(tensor.dtype).view(shape) + shift.to(tensor.dtype).view(shape)


def normalized_with_own_update(given: Keywords, store: Callable[[Tensor, Tensor], Any]) -> Tensor:
    """PopART would keep the statistics of only one call of a micro-batch, and only in training."""
    samples = given["input"].detach().float().transpose(0, 1).reshape(given["input"].shape[1], -1)
    mean, count, momentum = samples.mean(1), samples.shape[1], given["momentum"]
    deviations = samples - mean.unsqueeze(1)
    variance = (deviations * deviations).sum(1) / (count - 1)
    for name, statistic in (("running_mean", mean), ("running_var", variance)):
        running: Optional[Tensor] = given[name]
        if running is not None:
            store(running, running.float() * (1 - momentum) + statistic * momentum)
    return F.batch_norm(given["input"], None, None, given["weight"], given["bias"], True, 0.0, given["eps"])

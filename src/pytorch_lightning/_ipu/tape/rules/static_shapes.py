"""Rules for functions that look at values, although their shapes are fixed or follow from host tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.calls import Arguments, Keywords
from ..protocol import RecorderProtocol
from .registry import decomposition, rule


@decomposition("one_hot")
def _one_hot(input: Tensor, num_classes: int = -1) -> Any:
    return NotImplemented if num_classes < 0 else (input.unsqueeze(-1) == torch.arange(num_classes)).long()


@decomposition("embedding")
def _embedding(
    input: Tensor, weight: Tensor, *args: Any, max_norm: Any = None, norm_type: float = 2, **rest: Any
) -> Any:
    """Spells out how ``max_norm`` scales the used rows of the weight down in place."""
    if max_norm is None:
        return NotImplemented
    with torch.no_grad():
        is_used = torch.zeros(len(weight)).index_add(0, input.reshape(-1), torch.ones(input.numel())).unsqueeze(1) > 0
        norms = weight.norm(norm_type, 1, keepdim=True)
        weight.copy_(torch.where(is_used & (norms > max_norm), weight * (max_norm / (norms + 1e-7)), weight))
    return F.embedding(input, weight, **rest)


@decomposition("masked_select")
def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask) if input.shape != mask.shape else (input, mask)
    return input[mask]


@decomposition("repeat_interleave")
def _repeat_interleave(input: Tensor, repeats: Any = None, dim: Any = None, *, output_size: Any = None) -> Any:
    if repeats is None:
        return NotImplemented
    input, dim = (input.reshape(-1), 0) if dim is None else (input, dim % input.dim())
    if isinstance(repeats, Tensor):
        return input.index_select(dim, torch.arange(input.shape[dim]).repeat_interleave(torch.tensor(repeats.tolist())))
    shape = [*input.shape[: dim + 1], repeats, *input.shape[dim + 1 :]]
    return input.unsqueeze(dim + 1).expand(shape).flatten(dim, dim + 1).contiguous()


@rule("tensor_split")
def _tensor_split(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Reads a tensor of indices before the call.

    torch takes them straight from the tensor's memory, where shape propagation does not see the read.
    """
    given = {**dict(zip(("input", "places", "dim"), args)), **kwargs}
    tensor, dim = given.pop("input"), given.pop("dim", 0)
    (places,) = given.values()
    places = recorder.read(places).tolist() if isinstance(places, Tensor) else places
    if not recorder.tracker.is_on_device(tensor):
        return tensor.tensor_split(places, dim)
    return recorder.record(Tensor.tensor_split, name, (tensor, places, dim), {})


@decomposition("_sparse_mm spmm")
def _sparse_product(sparse: Tensor, dense: Tensor) -> Tensor:
    return sparse.to_dense() @ dense

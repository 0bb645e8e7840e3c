"""Makes ``nn.TransformerEncoder`` give zeros for the padding, as torch's fast path does in evaluation."""

from typing import Any, Callable

import torch
from torch import Tensor, nn

from ..base.patching import shadowed
from .recorder import Recorder

_CUTS_TO_THE_LONGEST = torch.__version__.startswith("2.0.")


def forward(
    recorder: Recorder,
    stock: Callable,
    encoder: Any,
    src: Tensor,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Runs the encoder, and clears the padding if the CPU would have taken the fast path.

    torch never takes that path under autocast, nor while its calls are intercepted.
    """
    padding, norm = src_key_padding_mask, encoder.norm
    if padding is None or mask is not None or recorder.precision == "16-mixed" or not _leaves_out_padding(encoder, src):
        return stock(encoder, src, mask, padding, *args, **kwargs)
    with shadowed(encoder, norm=None):
        output = stock(encoder, src, mask, padding, *args, **kwargs)
    is_padding = padding != 0
    is_at_the_end = (is_padding[:, 1:].int() >= is_padding[:, :-1].int()).all()
    output = output.masked_fill((is_padding & is_at_the_end).unsqueeze(-1), 0.0)
    if _CUTS_TO_THE_LONGEST and is_at_the_end:
        output = output[:, : int((~is_padding).sum(1).max())]
    return output if norm is None else norm(output)


def _leaves_out_padding(encoder: Any, src: Tensor) -> bool:
    """Tells whether the encoder and its input meet torch's conditions for the fast path."""
    layer = encoder.layers[0]
    if not isinstance(layer, nn.TransformerEncoderLayer) or layer.training or not encoder.enable_nested_tensor:
        return False
    attention = layer.self_attn
    is_plain = layer.activation_relu_or_gelu and not layer.norm_first and layer.norm1.eps == layer.norm2.eps
    is_fused = attention.batch_first and attention.in_proj_bias is not None and attention.num_heads % 2 == 0
    is_derived = torch.is_grad_enabled() and any(each.requires_grad for each in (src, *layer.parameters()))
    is_enabled = not hasattr(torch.backends, "mha") or torch.backends.mha.get_fastpath_enabled()
    return bool(is_plain and is_fused and is_enabled and src.dim() == 3 and not is_derived)

"""Decides the types in which a call computes under the 16-bit modes. The lists follow torch's autocast on a GPU."""

from typing import Dict, List

import torch

from ..base.calls import Arguments, Keywords
from .graph import Kind, Value

IN_FLOAT16 = {
    "__matmul__", "__rmatmul__", "addbmm", "addmm", "addmv", "addr", "baddbmm", "bilinear", "bmm", "chain_matmul",
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolution", "einsum",
    "gru", "gru_cell", "linalg_matmul", "linalg_multi_dot", "linear", "lstm", "lstm_cell", "matmul", "mm", "mv",
    "prelu", "rnn_relu", "rnn_relu_cell", "rnn_tanh", "rnn_tanh_cell", "scaled_dot_product_attention",
    "serializedMatMul", "tensordot",
}  # fmt: skip
_IN_FLOAT32 = {
    "__pow__", "__rdiv__", "__rpow__", "__rtruediv__", "_log_softmax", "_softmax", "acos", "asin", "cdist", "cosh",
    "cosine_similarity", "cumprod", "cumsum", "dist", "erfinv", "exp", "exp2", "expm1", "group_norm", "instance_norm",
    "layer_norm", "linalg_matrix_norm", "linalg_norm", "linalg_vector_norm", "log", "log10", "log1p", "log2",
    "log_sigmoid", "log_softmax", "logaddexp", "logcumsumexp", "logit", "logsumexp", "mean", "nanmean", "nansum",
    "norm", "normalize", "pairwise_distance", "pdist", "pow", "prod", "reciprocal", "renorm", "rms_norm", "rsqrt",
    "sinh", "softmax", "softmin", "softplus", "square", "std", "std_mean", "sum", "tan", "var", "var_mean", "xlogy",
}  # fmt: skip
_LOSSES = {"binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "kl_div"}
# These take operands of several types as they are.
_MIX_TYPES = {
    "__add__", "__mul__", "__radd__", "__rmul__", "__rsub__", "__sub__", "__truediv__", "add", "batch_norm", "copy_",
    "div", "mul", "sub", "to",
}  # fmt: skip
#: An optimizer changes float16 weights and float32 state with these. They compute in the wider type.
_UPDATES = {"add_", "addcdiv_", "addcmul_", "div_", "mul_", "sub_"}
#: torch has no float16 form of these, nor of most of `linalg`, where it would be far too coarse.
_NEED_FLOAT32 = {
    "cholesky", "cholesky_inverse", "cholesky_solve", "det", "inverse", "logdet", "matrix_exp", "qr", "slogdet",
    "triangular_solve", "complex", "polar", "stft", "view_as_complex",
}  # fmt: skip
_LINALG_IN_FLOAT16 = {"linalg_cross", "linalg_diagonal", "linalg_vecdot", "linalg_vector_norm", *IN_FLOAT16}
#: Under "16-true", the sum over one image is beyond float16 already.
_SUMS = {"nansum", "sum"}
#: They take one element of each row, so their sum is widened, and the scores of a large vocabulary are not.
_PICKING_LOSSES = {"cross_entropy", "nll_loss"}


def is_autocast_off() -> bool:
    """Tells whether the step is inside ``torch.autocast(..., enabled=False)``, where operands keep their types."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def _is_widened(name: str, precision: str) -> bool:
    """Tells whether the function computes in float32, whatever its operands are."""
    is_loss = name in _LOSSES or (name.endswith("_loss") and name != "identity_loss")
    if (
        name in _NEED_FLOAT32
        or name.startswith("fft_")
        or (name.startswith("linalg_") and name not in _LINALG_IN_FLOAT16)
    ):
        return precision != "32-true"
    if precision == "16-true":
        return name in _SUMS or (is_loss and name not in _PICKING_LOSSES)
    return precision == "16-mixed" and (is_loss or name in _IN_FLOAT32)


def for_host(name: str, args: Arguments, kwargs: Keywords, precision: str) -> Keywords:
    """Returns the keywords for a call on the host's tensors. Under "16-true" a sum is float32 there too."""
    is_sum = name in _SUMS and precision == "16-true" and args and args[0].dtype == torch.half
    return {"dtype": torch.float, **kwargs} if is_sum else kwargs


def casts_for(name: str, operands: List[Value], precision: str, autocasts: bool) -> Dict[int, torch.dtype]:
    """Returns the type for each operand that has to be cast, by its position.

    ``autocasts`` is false where the step has switched autocast off.
    """
    floats = {
        index: value.form.dtype
        for index, value in enumerate(operands)
        if value.form.dtype in (torch.half, torch.float) and value.node.kind is not Kind.NUMBER
    }
    is_mixed = len(set(floats.values())) > 1
    applies = precision == "16-mixed" and autocasts
    if name in IN_FLOAT16 and (applies or (is_mixed and precision == "16-true")):
        dtype = torch.half
    elif _is_widened(name, precision):
        dtype = torch.float
    elif not is_mixed or name in _MIX_TYPES or precision == "32-true":
        return {}
    elif name in _UPDATES:
        return {index: torch.float for index, own in floats.items() if index and own != torch.float}
    elif name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or name.startswith("__i"):
        dtype = floats.get(0, torch.float)  # what is changed in place keeps its type
    else:
        dtype = torch.half if precision == "16-true" and name.endswith("_norm") else torch.float
    return {index: dtype for index, own in floats.items() if own != dtype}

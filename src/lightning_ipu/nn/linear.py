"""A linear layer that the IPU multiplies piece by piece."""

import math
from typing import Any, List, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .arguments import whole_number
from .executor import tracing_poptorch

_POPTORCH_MODES = {"output_channels": "OutputChannels", "reducing_dim": "ReducingDim"}
_PIECE_WIDTH = 8192
_MOST_PIECES = 64  # each piece adds code, which lives in the same memory


class SerializedLinear(nn.Linear):
    """An ``nn.Linear`` that needs less temporary memory on the IPU. Elsewhere it computes as ``nn.Linear`` does.

    The other arguments, the initial values and the state dict are those of ``nn.Linear``.

    Args:
        factor: The number of pieces. It must divide the dimension that is split. The default aims at pieces of at
            most 8,192 features.
        mode: ``"output_channels"`` splits ``out_features``, and ``"reducing_dim"`` splits ``in_features``.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Optional[torch.dtype] = None,
        *,
        factor: Optional[int] = None,
        mode: str = "output_channels",
    ) -> None:
        if not isinstance(bias, bool) and bias not in (0, 1, None):
            raise TypeError(f"`bias` is {bias!r}, but it is True or False, as in `nn.Linear`. Pass `factor=` by name.")
        if mode not in _POPTORCH_MODES:
            raise ValueError(f"`mode` is {mode!r}, which names no dimension. Choose from {list(_POPTORCH_MODES)}.")
        name, size = ("out_features", out_features) if mode == "output_channels" else ("in_features", in_features)
        factor = default_factor(size) if factor is None else whole_number("factor", factor, minimum=1)
        if size % factor:
            raise ValueError(
                f"`factor={factor}` does not divide `{name}={size}`, and the IPU needs equal pieces. Choose from"
                f" {_divisors(size)}, or pad `{name}` to {math.ceil(size / factor) * factor}."
            )
        super().__init__(in_features, out_features, bias, device, dtype)
        self.factor = factor
        self.mode = mode

    def forward(self, input: Tensor) -> Tensor:
        poptorch = tracing_poptorch()
        if poptorch is not None:
            return project_on_ipu(poptorch, input, self.weight, self.bias, self.factor, self.mode)
        if lacks_fast_matmul(input):
            return F.linear(input.float(), self.weight.float(), None if self.bias is None else self.bias.float()).half()
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, factor={self.factor}, mode={self.mode!r}"


def _divisors(size: int) -> List[int]:
    return [n for n in range(1, _MOST_PIECES + 1) if size % n == 0]


def default_factor(size: int) -> int:
    """The fewest equal pieces that are narrow enough or, failing that, the most that `size` allows."""
    divisors = _divisors(size)
    return next((n for n in divisors if size // n <= _PIECE_WIDTH), divisors[-1])


def lacks_fast_matmul(tensor: Tensor) -> bool:
    """On the CPU, a float16 matmul is missing from torch 2.0 and very slow in later versions."""
    return tensor.dtype == torch.float16 and tensor.device.type == "cpu"


def project_on_ipu(
    poptorch: Any, input: Tensor, weight: Tensor, bias: Optional[Tensor], factor: int, mode: str = "output_channels"
) -> Tensor:
    """``F.linear`` in the input's type, so that float32 weights can serve float16 activations."""
    rows, columns = input.reshape(-1, input.shape[-1]), weight.to(input.dtype).t()
    if factor == 1:
        output = torch.matmul(rows, columns)
    else:
        serialization = getattr(poptorch.MatMulSerializationMode, _POPTORCH_MODES[mode])
        # PopART would slice the weight's update and its optimizer state, if only views and a cast lay in between.
        dim = 1 if mode == "output_channels" else 0
        columns = torch.cat(columns.chunk(2, dim), dim)
        # Pieces of the reducing dimension are added up, which float16 would do badly.
        output = poptorch.serializedMatMul(rows, columns, serialization, factor, keep_precision=mode == "reducing_dim")
    if bias is not None:
        output = output + bias.to(input.dtype)
    return output.reshape(*input.shape[:-1], weight.shape[0])

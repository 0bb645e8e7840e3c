import math
from typing import Any, Optional, Union

from torch.nn import Module
from typing_extensions import override

from ..._ipu.batching.halving import halved, halved_batch
from ..._ipu.batching.staging import Staging
from .precision import Precision

_PRECISIONS = {"32": "32-true", "32-true": "32-true", "16": "16-mixed", "16-mixed": "16-mixed", "16-true": "16-true"}


class IPUPrecision(Precision):
    """Precision plugin for IPUs.

    .. warning:: This is an experimental feature.

    Args:
        precision: ``"32-true"``, ``"16-mixed"`` (float16 inputs, float32 weights) or ``"16-true"`` (both in float16).
        loss_scaling: A factor that keeps small float16 gradients from underflowing, or ``"auto"`` to let the device
            adapt it. It changes neither the update nor the reported loss.

    Raises:
        ValueError: If the IPU has no such precision, or the scaling is not positive.
    """

    def __init__(self, precision: Union[str, int] = "32-true", loss_scaling: Union[float, str, None] = None) -> None:
        if str(precision) not in _PRECISIONS:
            raise ValueError(
                f"`Trainer(accelerator='ipu', precision={precision!r})` is not supported. An IPU computes in float32"
                " and float16: use '32-true', '16-mixed' or '16-true'."
            )
        is_factor = isinstance(loss_scaling, (int, float)) and 0 < loss_scaling < math.inf
        if isinstance(loss_scaling, bool) or not (is_factor or loss_scaling in (None, "auto")):
            raise ValueError(f"`loss_scaling={loss_scaling!r}` is not valid. Use a positive number, 'auto' or None.")
        self.precision = _PRECISIONS[str(precision)]  # type: ignore[assignment]
        if loss_scaling == "auto" and self.precision == "32-true":
            raise ValueError("`loss_scaling='auto'` follows float16 gradients. Use it with '16-mixed' or '16-true'.")
        self.loss_scaling = loss_scaling

    @override
    def convert_module(self, module: Module) -> Module:
        """Converts the module to float16 under ``"16-true"``, and refuses a weight that is too large for that."""
        if self.precision != "16-true":
            return module
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):  # before any is changed
            halved(tensor, f"The weight `{name}`", "Use `precision='16-mixed'`")
        return module.half()

    def cast_batch(self, batch: Any, staging: Optional[Staging] = None) -> Any:
        """Returns the batch, or in the 16-bit modes a copy with float16 in place of each floating-point tensor.

        ``convert_input`` would do this before the batch-transfer hooks, which run on the CPU and need float32.
        """
        return batch if self.precision == "32-true" else halved_batch(batch, staging)


IPUPrecisionPlugin = IPUPrecision

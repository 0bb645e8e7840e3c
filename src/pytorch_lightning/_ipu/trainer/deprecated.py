"""The wrapper that ``strategies.ipu`` still offers to older programs."""

from typing import TYPE_CHECKING, Any, Union

from torch.nn import Module

from ...plugins.precision.ipu import IPUPrecision
from ...trainer.states import RunningStage
from ...utilities.rank_zero import rank_zero_deprecation
from . import internals
from .stages import HOOKS

if TYPE_CHECKING:
    from ... import LightningModule


class LightningIPUModule(Module):
    """Casts the inputs of a ``LightningModule`` to the precision, and calls the step of the running stage.

    .. deprecated:: 1.7.0
        ``IPUStrategy`` casts the batch on the host, and needs no wrapper.
    """

    def __init__(self, pl_module: "LightningModule", precision: Union[str, int]) -> None:
        rank_zero_deprecation(
            "`LightningIPUModule` has been deprecated in v1.7.0 and will be removed in a future release. Pass the"
            " `LightningModule` itself to a `Trainer` with `accelerator='ipu'`."
        )
        super().__init__()
        self.module = pl_module
        self.precision = precision

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        inputs = IPUPrecision("16-mixed" if self.precision == "mixed" else self.precision).cast_batch(inputs)
        trainer = internals.attached_trainer(self.module)
        stage = None if trainer is None else trainer.state.stage
        hook = HOOKS.get(RunningStage.VALIDATING if stage == RunningStage.SANITY_CHECKING else stage)  # type: ignore
        return (self.module if hook is None else getattr(self.module, hook))(*inputs, **kwargs)

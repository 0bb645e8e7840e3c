"""Which of a module's parameters and buffers go to the device, and where the module holds them."""

from typing import Any, Dict, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from ...utilities.exceptions import MisconfigurationException


class Registration(NamedTuple):
    """One place in which a module holds a weight. A tied weight has several registrations and one ``name``."""

    store: Dict[str, Any]  #: the module's dictionary of parameters or of buffers
    key: str
    name: str

    def held(self) -> Any:
        """Returns what the module holds in this place now, or ``None`` if the entry has been deleted."""
        return self.store[self.key] if self.key in self.store else None  # noqa: SIM401  # TorchScript's has no `get`


def device_modules(root: nn.Module) -> Dict[str, nn.Module]:
    """Returns all modules by their paths, except the metrics, which stay on the host."""
    metrics = [module for module in root.modules() if isinstance(module, Metric)]
    on_host = {id(inner) for metric in metrics for inner in metric.modules()}
    return {path: module for path, module in root.named_modules() if id(module) not in on_host}


def is_for_device(name: str, tensor: Tensor) -> bool:
    """Tells whether the device keeps this weight. Refuses a parameter that the device could not train."""
    if nn.parameter.is_lazy(tensor):
        raise MisconfigurationException(f"The lazy weight `{name}` has no shape yet. Call the model once in `setup`.")
    if tensor.dtype in (torch.float, torch.half):
        return tensor.layout is torch.strided and tensor.numel() > 0
    if isinstance(tensor, nn.Parameter) and (tensor.is_floating_point() or tensor.is_complex()):
        remedy = "Call `.float()` on the model"
        if tensor.is_complex():
            remedy = "Store `torch.view_as_real` of it, and call `torch.view_as_complex` in the step"
        raise MisconfigurationException(f"The weight `{name}` is {tensor.dtype}, which an IPU does not have. {remedy}.")
    return False

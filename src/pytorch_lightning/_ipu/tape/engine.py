"""Leads a step's ``backward`` and ``autograd.grad`` from torch's autograd engine to the tape."""

from typing import Any, Tuple

from ..base.private import without_modes
from .recorder import active


class Engine:
    """Takes the place of torch's engine during a run. It passes each backward pass on that is not a step's."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def run_backward(self, roots: Tuple[Any, ...], gradients: Any, *settings: Any, **named: Any) -> Any:
        recorder = active()
        with without_modes():
            if recorder is not None and recorder.uses_device(roots):
                _, keeps_graph, inputs, *rest = settings
                how = {**dict(zip(("allow_unreachable", "accumulate_grad"), rest)), **named}
                return recorder.autograd.run_engine(roots, gradients, keeps_graph, inputs, **how)
        return self._stock.run_backward(roots, gradients, *settings, **named)

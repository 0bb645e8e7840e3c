"""Checks in torch's own layers that would fail in a trace for no good reason."""

import inspect
from functools import partial
from typing import Any, Callable, Dict

from torch import Tensor, nn


def stand_ins(module: nn.Module) -> Dict[str, Callable]:
    """The methods to shadow while the module is traced."""
    if isinstance(module, nn.RNNBase):
        return {"check_input": partial(_check_recurrent_input, module)}
    if isinstance(module, (nn.TransformerEncoder, nn.TransformerDecoder)):
        return {"forward": partial(_without_causal_detection, module.forward)}
    return {}


def _check_recurrent_input(module: nn.RNNBase, input: Tensor, batch_sizes: Any) -> None:
    """torch accepts float16 inputs to float32 weights only under its own autocast, and we cast them ourselves."""
    type(module).check_input(module, input.to(next(module.parameters()).dtype), batch_sizes)


def _without_causal_detection(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """torch reads the mask's values to find out whether it is causal. The mask is applied either way."""
    signature = inspect.signature(forward)
    bound = signature.bind(*args, **kwargs)
    for flag in {"is_causal", "tgt_is_causal"}.intersection(signature.parameters):
        bound.arguments[flag] = bound.arguments.get(flag) or False
    return forward(*bound.args, **bound.kwargs)

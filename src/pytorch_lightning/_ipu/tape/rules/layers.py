"""Rules for attention, for norms with running statistics, and for the loop of PopTorch."""

from typing import Any

import torch
import torch.nn.functional as F

from ...base.calls import Arguments, Keywords, bound
from ...base.errors import refusal
from ..protocol import RecorderProtocol
from .registry import rule


@rule("multi_head_attention_forward")
def _attention(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Records attention part by part under the 16-bit modes, where its products and its softmax differ in type."""
    if recorder.precision == "32-true":
        return recorder.record(func, name, args, kwargs)
    return recorder.step_into(func, args, kwargs)


@rule("fused_moving_avg_obs_fake_quant")
def _fused_observer(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Refuses the operator, which resizes its operands and has no form on the device."""
    raise refusal(
        "An IPU has no fused observer for quantization. Use a configuration with `FakeQuantize`, such as"
        " `torch.ao.quantization.default_qat_qconfig`."
    )


@rule("batch_norm instance_norm")
def _norm(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Records a norm with running statistics.

    Only PopART's training program updates a batch norm's statistics itself. Elsewhere their update is spelled out.
    """
    functional = getattr(F, name)
    if func is not functional:  # torch's own function takes the same arguments in another order
        switch = "training" if name == "batch_norm" else "use_input_stats"
        order = ("input", "weight", "bias", "running_mean", "running_var", switch, "momentum", "eps")
        input, weight, bias, mean, variance, *settings = *args, *(kwargs[key] for key in order[len(args) :])
        return recorder.call(functional, input, mean, variance, weight, bias, *settings[:3])
    given = bound(func, args, kwargs)
    input, mean, variance = (given.pop(key) for key in ("input", "running_mean", "running_var"))
    updates = mean is not None and given.get("training", given.get("use_input_stats"))
    is_kept = updates and name == "batch_norm" and recorder.trains and recorder.tracker.note_statistics(mean, variance)
    if not updates or (is_kept and recorder.is_native and recorder.may_fuse_norms):
        return recorder.record(func, name, (input, mean, variance), given)
    with recorder.functions, torch.no_grad():
        samples = input.float().transpose(0, 1)
        samples = samples.reshape(len(samples), 1 if name == "batch_norm" else len(input), -1)
        mean.lerp_(samples.mean((1, 2)).to(mean.dtype), given["momentum"])
        variance.lerp_(samples.var(2).mean(1).to(variance.dtype), given["momentum"])
    return recorder.record(func, name, (input, None, None), given)


@rule("start_for_loop for_loop")
def _loop(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    raise refusal("A step must call this function as `poptorch.for_loop`. Import `poptorch`, and not the name itself.")

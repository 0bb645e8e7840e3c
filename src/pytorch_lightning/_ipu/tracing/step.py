"""Runs one of the LightningModule's steps inside PopTorch's trace."""

import random
from collections.abc import Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, List, Optional, Sequence, Set, Tuple

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from .. import internals, placement
from ..data import batches, trees
from ..imports import import_poptorch
from ..lowering.lowerer import Lowerer
from ..lowering.stages import Sharing, Stages
from ..patching import shadowed
from ..weights import Weights, device_modules
from . import layers
from .capture import Capture, Effects, is_on_device
from .errors import refusal
from .functions import IPU, StepFunctions
from .guards import Guards, Source
from .manual import ManualOptimization
from .placeholders import BatchLeaf, BatchText, HostResult, LiveNumber
from .spy import Spy
from .writes import Writes

if TYPE_CHECKING:
    from ... import Trainer

_GET_ITEM, _SET_ITEM = Tensor.__getitem__, Tensor.__setitem__
_RUNS_ONCE = "On the IPU the step's Python runs once, when it is compiled"


class Root(nn.Module):
    """What PopTorch wraps. It holds mirrors of the weights, and hands its one call to ``on_trace``."""

    def forward(self, *inputs: Tensor) -> Tuple[Tensor, ...]:
        weights = {**dict(self.named_parameters()), **dict(self.named_buffers())}
        return vars(self)["on_trace"](weights, inputs)


@dataclass
class Request:
    """The inputs of the device are the batch's tensors, the micro-batch's index, and the live numbers."""

    hook: str
    example: batches.MicroBatch
    later_arguments: Sequence[Any]  #: after the batch, as Lightning gave them
    live: List[Source]
    micro_batches: int  #: in one of Lightning's steps
    loss_factor: float
    sharing: Optional[Sharing]  #: ``None`` without a pipeline
    own_norms: Set[str]


@dataclass
class Trace:
    effects: Effects
    guards: Guards
    fixed_text: Dict[int, str]  #: the strings of the batch that the step has used, by position
    blocks: placement.Blocks
    #: Numbers that the step has read, and that change with every step if it trains.
    counters: List[Source]
    hyperparameters: List[Source]
    clip_norm: Optional[float]
    changed_weights: List[str] = field(default_factory=list)
    counted: Dict[str, int] = field(default_factory=dict)  #: what a micro-batch adds to the batch counters
    warnings: List[str] = field(default_factory=list)
    stages: Stages = field(init=False)
    lowerer: Lowerer = field(init=False)


def run_users_step(step: Callable, arguments: List[Any]) -> Any:
    """The frames below this one are the user's."""
    return step(*arguments)


def _outside_modes(function: Callable, *args: Any) -> Any:
    with torch._C.DisableTorchFunction():
        return function(*args)


def _get_item(tensor: Tensor, index: Any) -> Any:
    """torch 2.0 shows a function mode only some uses of square brackets."""
    if torch.overrides.has_torch_function_unary(tensor):
        return torch.overrides.handle_torch_function(_GET_ITEM, (tensor,), tensor, index)
    return _GET_ITEM(tensor, index)


def _set_item(tensor: Tensor, index: Any, value: Any) -> Any:
    if torch.overrides.has_torch_function_unary(tensor):
        return torch.overrides.handle_torch_function(_SET_ITEM, (tensor,), tensor, index, value)
    return _SET_ITEM(tensor, index, value)


@contextmanager
def _showing_square_brackets() -> Iterator[None]:
    Tensor.__getitem__, Tensor.__setitem__ = _get_item, _set_item  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        del Tensor.__getitem__, Tensor.__setitem__


def _host_random_state() -> Any:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), keys.tobytes(), position  # type: ignore[attr-defined]


class StepTracer:
    def __init__(self, trainer: "Trainer", weights: Weights, request: Request) -> None:
        self._trainer, self._weights, self._request = trainer, weights, request
        self._module = trainer.lightning_module
        self._training = request.hook == "training_step"
        self._used_text: Set[int] = set()

    def trace(self, on_device: Dict[str, Tensor], inputs: Sequence[Tensor]) -> Tuple[Trace, Tuple[Tensor, ...]]:
        """Returns what the host needs, and the program's outputs."""
        request, module = self._request, self._module
        versions = {name: tensor._version for name, tensor in on_device.items()}
        random_state = _host_random_state()
        with ExitStack() as stack:
            stack.enter_context(self._weights.swapped(on_device))
            blocks = stack.enter_context(placement.following_blocks(module))
            stages = placement.stages_for(blocks, request.sharing)
            lowerer = Lowerer(on_device, self._training, stages, request.own_norms)
            capture = Capture(stack, lambda tensor: _outside_modes(lowerer.read, tensor))
            twins = {id(self._weights.tensors[name]): tensor for name, tensor in on_device.items()}
            functions = StepFunctions(capture, lowerer, twins, self._trainer.precision_plugin.precision, self._training)
            functions.mark_from_batch(list(inputs))
            manual = None
            if self._training and not module.automatic_optimization:
                manual = ManualOptimization(self._trainer, capture, functions, stack)
            arguments, live = self._arguments(inputs, functions)
            result, spy, writes = self._run(arguments, live, capture, functions, stack)

            changed = self._changed_weights(on_device, versions, lowerer)
            capture.effects.samples = batches.count_samples(request.example.tree)
            capture.effects.result = capture.template(result)
            outputs = list(capture.outputs)
            if self._training:
                loss = self._returned_loss(result) if manual is None else manual.loss()
                functions.gradients.refuse_custom_backward(loss)
                others = [output for output in outputs if output is not capture.output_of(loss)]
                stored = [lowerer.read(on_device[name]) for name in changed]
                outputs.append(self._mark_loss(lowerer.read(loss), [*others, *stored]))
            else:  # PopTorch builds no program if all results are constants
                outputs.append(inputs[-1] + 1)

        counters = self._weights.batch_counters
        trace = Trace(
            capture.effects,
            spy.guards(),
            {position: request.example.leaves[position] for position in self._used_text},
            blocks,
            [spy.sources[label] for label in spy.values if label == "trainer.global_step"],
            [spy.sources[label] for label in spy.hyperparameters if type(spy.values.get(label)) is float],
            None if manual is None else manual.clip_norm,
            changed,
            {name: on_device[name]._version - versions[name] for name in counters},
        )
        trace.stages, trace.lowerer = stages, lowerer
        trace.warnings = self._warnings(spy, writes, capture, manual is not None, random_state != _host_random_state())
        return trace, tuple(outputs)

    def _arguments(self, inputs: Sequence[Tensor], functions: StepFunctions) -> Tuple[List[Any], Dict[str, Tensor]]:
        request, supply = self._request, iter(inputs)

        def stand_in(position: int, leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return next(supply) if leaf.dim() else next(supply).reshape(())
            if isinstance(leaf, str):
                return BatchText.of(leaf, position, self._used_text)
            return BatchLeaf(position, type(leaf)) if isinstance(leaf, batches.HOST_LEAVES) else leaf

        leaves = [stand_in(position, leaf) for position, leaf in enumerate(request.example.leaves)]
        batch_idx, *numbers = [tensor.reshape(()) for tensor in supply]
        for number in (batch_idx, *numbers):
            number.__class__ = LiveNumber
        functions.mark_from_batch([batch_idx, *numbers, *(leaf for leaf in leaves if isinstance(leaf, Tensor))])
        later = [batch_idx, *request.later_arguments[1:]] if request.later_arguments else []
        live = {source.label: number for source, number in zip(request.live, numbers)}
        return [trees.unflatten(request.example.tree, leaves), *later], live

    def _run(
        self,
        arguments: List[Any],
        live: Dict[str, Tensor],
        capture: Capture,
        functions: StepFunctions,
        stack: ExitStack,
    ) -> Tuple[Any, Spy, Writes]:
        trainer, module = self._trainer, self._module
        step, modules = getattr(module, self._request.hook), device_modules(module)
        capture.take_over_logging(module)
        for each in module.modules():
            if isinstance(each, (Metric, MetricCollection)):
                capture.take_over_metric(each)
            stack.enter_context(shadowed(each, **layers.stand_ins(each)))
            stack.enter_context(internals.reporting_device(each, IPU))
        spy = Spy(capture, live, self._request.micro_batches)
        try:
            for optimizer in trainer.optimizers:
                spy.watch_optimizer(optimizer, [config.scheduler for config in trainer.lr_scheduler_configs])
            for path, each in modules.items():
                spy.watch(each, f"self.{path}".rstrip("."))
            spy.watch(trainer, "trainer", is_opaque=True)
            with functions, _showing_square_brackets():
                result = run_users_step(step, arguments)
        finally:
            spy.stop()
            writes = Writes(spy, capture, functions.depends_on_batch)
            writes.undo()
        if writes.refusals:
            raise writes.refusals[0]
        return result, spy, writes

    def _changed_weights(self, on_device: Dict[str, Tensor], versions: Dict[str, int], lowerer: Lowerer) -> List[str]:
        for slot in self._weights.slots:  # `self.total = self.total + x` rebinds what the device keeps in one place
            assigned, own = slot.store.get(slot.key), on_device[slot.name]
            if assigned is not own:
                if assigned is None or assigned.shape != own.shape:
                    raise refusal(f"The step removes or reshapes `{slot.name}`, and an IPU program has fixed shapes.")
                with torch.no_grad():
                    lowerer.call(Tensor.copy_, (own, lowerer.read(assigned).detach().to(IPU)), {})
        counters = self._weights.batch_counters
        changed = [name for name, t in on_device.items() if t._version != versions[name] and name not in counters]
        for name in changed:
            if not on_device[name].is_floating_point():
                raise refusal(
                    f"The step changes the buffer `{name}`, but PopTorch compiles integer and boolean buffers in as"
                    " constants. Make it a float buffer."
                )
            if on_device[name].requires_grad:
                raise refusal(f"The step changes the trained parameter `{name}`. Do that in `on_train_batch_end`.")
        return changed

    def _returned_loss(self, result: Any) -> Tensor:
        loss: Any = result.get("loss") if isinstance(result, Mapping) else result
        if isinstance(loss, HostResult):
            raise refusal(
                "The loss comes from a torchmetrics object, and those are updated on the host. Use its counterpart in"
                " `torchmetrics.functional`."
            )
        if not (is_on_device(loss) and loss.numel() == 1 and loss.is_floating_point()):
            found = f"a tensor of shape {tuple(loss.shape)}" if is_on_device(loss) else repr(loss)
            raise refusal(
                f"`training_step` must return the loss as one float, or a dict with it under 'loss', but gave {found}."
                " An IPU updates on every batch; to skip one, multiply its loss by zero."
            )
        return loss

    def _mark_loss(self, loss: Tensor, other_results: List[Tensor]) -> Tensor:
        """PopTorch trains the one loss operation that flows into no other, whatever the model returns.

        So ours comes last, and every other result flows into it, without a gradient: a logged loss is then no rival.
        """
        objective = loss.float().reshape(())
        if self._request.loss_factor != 1:
            objective = objective * self._request.loss_factor
        for other in other_results:
            objective = objective + other.detach().reshape(-1)[0].float() * 0
        return import_poptorch().identity_loss(objective, reduction="none")

    def _warnings(
        self, spy: Spy, writes: Writes, capture: Capture, is_manual: bool, drew_random_numbers: bool
    ) -> List[str]:
        hook = f"`{self._request.hook}`"
        if is_manual and writes.changed:
            raise refusal(
                f"{hook} changes `{writes.changed[0]}`, which may decide whether it steps. {_RUNS_ONCE}, and every"
                " batch gets the same update. Move that state into a hook."
            )
        # Small integers are shared objects, so their identity says little.
        followed = {id(v) for label, v in spy.values.items() if isinstance(v, float) or label.startswith("trainer.")}
        numbers = [name for name, value in capture.logged_numbers.items() if id(value) not in followed]
        return [
            *(
                f"{hook} changes `{label}`. {_RUNS_ONCE}, so this will not happen again. Change it in a hook such as"
                " `on_train_batch_start`, or keep it in a float buffer."
                for label in (*writes.changed, *writes.appended_once)
            ),
            *(
                f"{hook} stores a tensor in `{label}`. The host repeats that for every batch, but the step never sees"
                " an earlier batch's value. To accumulate, append to a list or use a torchmetrics object."
                for label in writes.overwritten
            ),
            *(
                f"{hook} logs the Python number `{name}`. {_RUNS_ONCE}, so it stays constant. If it should change,"
                " compute it as a tensor, or log it from a batch-end hook."
                for name in numbers
            ),
            *[
                f"{hook} draws random numbers from `random` or NumPy. {_RUNS_ONCE}, so every batch gets the same ones."
                " Use torch's random functions."
            ]
            * drew_random_numbers,
        ]

"""DDP for manual optimization: gradients cross between processes once per optimizer step."""

import math
import warnings
from functools import partial
from itertools import chain
from typing import Any, Callable, Dict, Iterable, List, Optional, Sequence, Set, Tuple, Union

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Embedding, EmbeddingBag, Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from typing_extensions import override

from ..core.optimizer import do_nothing_closure
from ..utilities.exceptions import MisconfigurationException
from .ddp import DDPStrategy

# DDP keeps its buckets small to overlap them with the backward pass. Nothing overlaps here, so fewer calls are faster.
_DEFAULT_BUCKET_CAP_MB = 64
_ACCEPTED_DDP_ARGUMENTS = {
    "broadcast_buffers",
    "bucket_cap_mb",
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "static_graph",
}
# What a process holds for a parameter. In any float type, the sum over the processes is still zero if nobody has a
# gradient, and infinite if somebody has a sparse one.
_NO_GRADIENT, _DENSE, _SPARSE = 0.0, 1.0, math.inf


class StepSyncDDPStrategy(DDPStrategy):
    """DDP that, in manual optimization, averages an optimizer's gradients once, when that optimizer steps.

    .. warning:: This is an experimental feature.

    Any number of ``manual_backward`` or bare ``backward`` calls may come before the step, over any number of batches,
    and parameters may go unused on some or all processes. All processes must step the same optimizers in the same
    order. In automatic optimization this is :class:`DDPStrategy`, unchanged.

    ``self.clip_gradients`` and ``on_before_optimizer_step`` see the averaged gradients. Other code between the backward
    pass and the step sees this process's own, unless it calls :meth:`reduce_gradients` first.

    The arguments are those of :class:`DDPStrategy`. Manual optimization follows ``bucket_cap_mb`` (64 by default) and
    ``broadcast_buffers``, and refuses communication hooks.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._replicas: Optional[_Replicas] = None  # set only during a fit in manual optimization
        self._undo: List[Callable[[], Any]] = []
        self._stepping: Optional[Optimizer] = None  # the optimizer whose step is running, outside its closure
        self._batches_done = 0

    def reduce_gradients(self, parameters: Union[Optimizer, Iterable[Tensor]]) -> None:
        """Averages the gradients of an optimizer, or of some parameters, now. All processes must call it.

        Call it before code of your own that needs the averages, such as ``torch.nn.utils.clip_grad_norm_``, your own
        ``GradScaler``, or an update written by hand. A later step sends the gradients again only if they changed. In
        automatic optimization it does nothing, since DDP has already averaged them.
        """
        if self._replicas is None:
            return
        chosen = self._replicas.select(parameters)
        if not self._is_part_of_running_step(chosen):
            self._replicas.average_gradients(chosen)
            self._replicas.remember_gradients(chosen)

    @override
    def configure_ddp(self) -> None:
        module = self.lightning_module
        assert module is not None
        if module.automatic_optimization:
            super().configure_ddp()
            return
        self._refuse_wrapper_arguments()
        bucket_cap_mb = self._ddp_kwargs.get("bucket_cap_mb") or _DEFAULT_BUCKET_CAP_MB
        self._replicas = _Replicas(module, self.root_device, int(bucket_cap_mb * 2**20))
        self._replicas.start_equal()
        self._batches_done = 0
        self._intercept_clipping()
        # The hooks are global so that they also see optimizers that the Trainer was never given.
        self._undo.append(register_optimizer_step_pre_hook(self._before_raw_step).remove)
        self._undo.append(register_optimizer_step_post_hook(self._after_raw_step).remove)

        scaler = getattr(self.precision_plugin, "scaler", None)
        if scaler is not None:
            # A scaler starts on first use, and a process may reach its first step with no backward pass of its own.
            scaler.scale(torch.zeros((), device=self.root_device))

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._replicas is None:
            return super().training_step(*args, **kwargs)
        self._stepping = None  # a raw step that raised never reached its post-hook
        output = super().training_step(*args, **kwargs)
        if self._ddp_kwargs.get("broadcast_buffers", True):
            self._replicas.broadcast_buffers()
        self._batches_done += 1
        if self._batches_done & (self._batches_done - 1) == 0:  # after batches 1, 2, 4, 8 ...: early, yet nearly free
            self._replicas.warn_if_drifted()
        return output

    @override
    def post_backward(self, closure_loss: Tensor) -> None:
        super().post_backward(closure_loss)
        if self._replicas is not None and self._stepping is not None:
            # This backward pass ran in `on_before_optimizer_step`, after the step's own reduction.
            self._reduce_for_step(self._stepping)

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Optional[Module] = None, **kwargs: Any
    ) -> Any:
        if self._replicas is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        # The reduction comes before the precision plugin's work, so that every scaler finds the same overflow.
        if closure is do_nothing_closure:
            self._reduce_for_step(optimizer)
        else:
            closure = partial(self._run_closure, optimizer, closure)
        outer, self._stepping = self._stepping, optimizer
        try:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        finally:
            self._stepping = outer

    @override
    def on_train_end(self) -> None:
        super().on_train_end()
        if self._replicas is not None:
            self._replicas.warn_if_drifted()

    @override
    def teardown(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._replicas = self._stepping = None
        super().teardown()

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(
            "ddp_step_sync", cls, description="DDP that, in manual optimization, reduces once per optimizer step"
        )

    def _refuse_wrapper_arguments(self) -> None:
        arguments = {
            "ddp_comm_state": self._ddp_comm_state,
            "ddp_comm_hook": self._ddp_comm_hook,
            "ddp_comm_wrapper": self._ddp_comm_wrapper,
            "model_averaging_period": self._model_averaging_period,
            **self._ddp_kwargs,
        }
        refused = [
            name for name, value in arguments.items() if value is not None and name not in _ACCEPTED_DDP_ARGUMENTS
        ]
        if refused:
            raise MisconfigurationException(
                f"`{type(self).__name__}` cannot apply {refused} in manual optimization, where it does not wrap the"
                " model in `DistributedDataParallel`. Remove them, or use `DDPStrategy`."
            )

    def _intercept_clipping(self) -> None:
        """``self.clip_gradients`` goes straight to the precision plugin, past the strategy."""
        attributes = vars(self.precision_plugin)
        clip = self.precision_plugin.clip_gradients
        if "clip_gradients" in attributes:
            self._undo.append(partial(attributes.update, clip_gradients=clip))
        else:
            self._undo.append(partial(attributes.pop, "clip_gradients"))
        attributes["clip_gradients"] = partial(self._reduce_and_clip, clip)

    def _reduce_and_clip(self, clip: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        assert self._replicas is not None
        self.reduce_gradients(optimizer)
        clip(optimizer, *args, **kwargs)
        parameters = self._replicas.select(optimizer)
        if not self._is_part_of_running_step(parameters):
            self._replicas.remember_gradients(parameters)  # equal gradients are still equal after clipping

    def _reduce_for_step(self, optimizer: Optimizer) -> None:
        assert self._replicas is not None
        self._replicas.average_gradients(self._replicas.select(optimizer))

    def _run_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        self._stepping = None
        loss = closure()
        self._reduce_for_step(optimizer)
        self._stepping = optimizer
        # LBFGS and line searches branch on the loss, and all processes must take the same branch.
        return _average_loss(loss, self.root_device)

    def _is_part_of_running_step(self, parameters: Sequence[Tensor]) -> bool:
        return self._stepping is not None and set(parameters) <= set(_parameters_of(self._stepping))

    def _before_raw_step(
        self, optimizer: Optimizer, args: Tuple[Any, ...], kwargs: Dict[str, Any]
    ) -> Optional[Tuple[Tuple[Any, ...], Dict[str, Any]]]:
        """Covers the steps that do not pass through :meth:`optimizer_step`."""
        assert self._replicas is not None
        parameters = self._replicas.select(optimizer)
        if not parameters or self._is_part_of_running_step(parameters):
            return None
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": partial(self._run_closure, optimizer, kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):  # `args[0]` is the optimizer
            args = (args[0], partial(self._run_closure, optimizer, args[1]), *args[2:])
        else:
            self._replicas.average_gradients(parameters)
        if self._stepping is None:
            self._stepping = optimizer
        return args, kwargs

    def _after_raw_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._stepping is optimizer:
            self._stepping = None


class _Replicas:
    """The collectives that keep the processes' copies of a module equal.

    Which collective runs, and at what size, never depends on anything that only one process knows.
    """

    def __init__(self, module: Module, device: torch.device, bucket_bytes: int) -> None:
        self._module = module
        self._device = device
        self._bucket_bytes = bucket_bytes
        self._workspaces: Dict[Tuple[torch.device, torch.dtype], Tensor] = {}
        self._averaged: Dict[Tensor, Tuple[Optional[Tensor], int]] = {}
        sparse = {m.weight for m in module.modules() if isinstance(m, (Embedding, EmbeddingBag)) and m.sparse}
        # A guess that all processes share. A wrong one costs time, never correctness.
        self._expected_dense: Set[Tensor] = {p for p in module.parameters() if p.requires_grad and p not in sparse}

    def select(self, parameters: Union[Optimizer, Iterable[Tensor]]) -> List[Tensor]:
        """Those of the given parameters that are replicated, in the module's order."""
        if isinstance(parameters, Tensor):
            parameters = [parameters]
        given = set(parameters if isinstance(parameters, Iterable) else _parameters_of(parameters))
        return [p for p in self._replicated(self._module.named_parameters()).values() if p in given]

    def start_equal(self) -> None:
        state = self._replicated(chain(self._module.named_parameters(), self._module.named_buffers()))
        layouts = _gather({name: f"{t.dtype}{list(t.shape)}" for name, t in state.items()})
        for rank, layout in enumerate(layouts):
            for name in chain(layouts[0], layout):
                if layout.get(name) != layouts[0].get(name):
                    raise RuntimeError(
                        f"`{name}` is {layouts[0].get(name, 'missing')} on rank 0 but {layout.get(name, 'missing')} on"
                        f" rank {rank}, so it cannot be replicated. Build the same model in every process."
                    )
        self._broadcast(state.values())

    def broadcast_buffers(self) -> None:
        self._broadcast(self._replicated(self._module.named_buffers()).values())

    def remember_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Notes that these gradients are equal on all processes, which may spare their next reduction."""
        self._averaged.update((p, (p.grad, _version(p.grad))) for p in parameters)

    @torch.no_grad()
    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Averaging twice is harmless: the part that is already common to all processes stays as it is."""
        if not parameters or self._are_still_averaged(parameters):
            return
        # The flags that say who has which gradient travel in the first bucket, not in a collective of their own.
        expected = [p for p in parameters if p in self._expected_dense]
        first = self._split(expected)[0] if expected else []
        averages, flags = self._all_reduce(first, [_flag(p.grad) for p in parameters])
        dense = {p for p, flag in zip(parameters, flags) if _NO_GRADIENT < flag < _SPARSE}
        _store_gradients(first, averages, dense)

        sent = set(first)
        for bucket in self._split(p for p in parameters if p in dense and p not in sent):
            _store_gradients(bucket, self._all_reduce(bucket)[0], dense)
        _average_sparse_gradients([p for p, flag in zip(parameters, flags) if flag == _SPARSE])
        self._expected_dense = (self._expected_dense - set(parameters)) | dense

    @torch.no_grad()
    def warn_if_drifted(self) -> None:
        """Catches the updates that no optimizer made."""
        parameters = self._replicated(self._module.named_parameters())
        sums = _gather([p.abs().sum(dtype=torch.float64).item() for p in parameters.values()])
        table = torch.tensor(sums, dtype=torch.float64)
        equal = torch.isclose(table, table[0], rtol=1e-7, atol=0.0, equal_nan=True).all(dim=0).tolist()
        drifted = [name for name, is_equal in zip(parameters, equal) if not is_equal]
        if drifted and dist.get_rank() == 0:
            warnings.warn(
                f"{len(drifted)} parameter(s) differ between the processes, first `{drifted[0]}`. Gradients are"
                " averaged when an optimizer steps, so something else changed them. Before an update of your own, call"
                " `self.trainer.strategy.reduce_gradients(parameters)`.",
                stacklevel=2,
            )

    def _replicated(self, named_tensors: Iterable[Tuple[str, Tensor]]) -> Dict[str, Tensor]:
        ignored = set(getattr(self._module, "_ddp_params_and_buffers_to_ignore", ()))
        return {name: tensor for name, tensor in named_tensors if name not in ignored}

    def _are_still_averaged(self, parameters: Sequence[Tensor]) -> bool:
        remembered = {p: self._averaged.pop(p) for p in parameters if p in self._averaged}
        if len(remembered) < len(parameters):
            return False
        changed = any(p.grad is not grad or _version(grad) != version for p, (grad, version) in remembered.items())
        # A later backward pass may have run on one process only, so they vote.
        votes = torch.tensor([int(changed)], dtype=torch.int32, device=self._device)
        dist.all_reduce(votes)
        return votes.item() == 0

    def _split(self, tensors: Iterable[Tensor]) -> List[List[Tensor]]:
        """Buckets of one device and type. Only a tensor that is alone in its bucket can exceed the cap."""
        buckets: List[List[Tensor]] = []
        filling: Dict[Tuple[torch.device, torch.dtype], Tuple[List[Tensor], int]] = {}
        for tensor in tensors:
            kind, size = (tensor.device, tensor.dtype), tensor.numel() * tensor.element_size()
            bucket, used = filling.get(kind, ([], 0))
            if not bucket or used + size > self._bucket_bytes:
                bucket, used = [], 0
                buckets.append(bucket)
            bucket.append(tensor)
            filling[kind] = (bucket, used + size)
        return buckets

    def _lay_out(self, bucket: Sequence[Tensor], spare: int = 0) -> Tuple[Tensor, List[Tensor]]:
        """A flat tensor with room for the bucket and `spare` more elements, and a view of it for each member."""
        device, dtype = kind = (bucket[0].device, bucket[0].dtype) if bucket else (self._device, torch.float32)
        sizes = [tensor.numel() for tensor in bucket] + [spare]
        if kind not in self._workspaces or len(self._workspaces[kind]) < sum(sizes):
            self._workspaces[kind] = torch.empty(sum(sizes), device=device, dtype=dtype)
        flat = self._workspaces[kind][: sum(sizes)]
        return flat, [piece.view(tensor.shape) for piece, tensor in zip(flat.split(sizes), bucket)]

    def _all_reduce(self, bucket: Sequence[Tensor], flags: Sequence[float] = ()) -> Tuple[List[Tensor], List[float]]:
        """The mean gradients, valid until the next collective, and the summed flags."""
        flat, views = self._lay_out(bucket, spare=len(flags))
        for parameter, view in zip(bucket, views):
            if _flag(parameter.grad) == _DENSE:
                assert parameter.grad is not None
                torch.div(parameter.grad, dist.get_world_size(), out=view)  # before the sum, which could overflow
            else:
                view.zero_()
        tail = flat[len(flat) - len(flags) :]
        tail.copy_(torch.tensor(flags))
        dist.all_reduce(flat)
        return views, tail.abs().tolist() if flags else []

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        is_source = dist.get_rank() == 0
        # Through `.data`, so that a graph kept for a later batch can still be differentiated.
        for bucket in self._split(tensor.data for tensor in tensors if tensor.numel()):
            flat, views = self._lay_out(bucket)
            if is_source:
                for tensor, view in zip(bucket, views):
                    view.copy_(tensor)
            dist.broadcast(flat.view(torch.uint8), src=0)  # not every backend knows every type
            if not is_source:
                for tensor, view in zip(bucket, views):
                    tensor.copy_(view)


def _parameters_of(optimizer: Optimizer) -> List[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _flag(gradient: Optional[Tensor]) -> float:
    if gradient is None:
        return _NO_GRADIENT
    return _SPARSE if gradient.is_sparse else _DENSE


def _version(gradient: Optional[Tensor]) -> int:
    return 0 if gradient is None else gradient._version


def _gather(value: Any) -> List[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _store_gradients(bucket: Sequence[Tensor], averages: Sequence[Tensor], dense: Set[Tensor]) -> None:
    for parameter, average in zip(bucket, averages):
        if parameter in dense:
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            parameter.grad.copy_(average)


def _average_sparse_gradients(parameters: Sequence[Tensor]) -> None:
    """Gathers them, since NCCL has no sparse all-reduce, and adds them in the same order on every process."""
    if not parameters:
        return
    own = [p.grad if p.grad is None else (p.grad.coalesce() if p.grad.is_sparse else p.grad).cpu() for p in parameters]
    for parameter, gradients in zip(parameters, zip(*_gather(own))):
        shares = [gradient / len(gradients) for gradient in gradients if gradient is not None]
        shares.sort(key=lambda share: share.is_sparse)  # torch adds sparse to dense, but not the other way round
        parameter.grad = sum(shares[1:], shares[0]).to(parameter.device)


def _average_loss(loss: Any, device: torch.device) -> Any:
    """The mean over the processes whose closure returned one number. Any other result is left as it is."""
    is_number = isinstance(loss, float) or (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point())
    value = loss.detach() if isinstance(loss, Tensor) else loss
    totals = torch.tensor([float(value), 1.0] if is_number else [0.0, 0.0], dtype=torch.float64, device=device)
    dist.all_reduce(totals)
    if not is_number:
        return loss
    mean = (totals[0] / totals[1]).item()
    return torch.full_like(loss, mean) if isinstance(loss, Tensor) else mean

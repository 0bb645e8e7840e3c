"""The collectives that keep the processes' copies of a module equal."""

import math
import warnings
from collections import Counter
from itertools import chain
from typing import Any, Dict, Iterable, List, Optional, Sequence, Set, Tuple, Union

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Embedding, EmbeddingBag, Module
from torch.optim import Optimizer

from .inspection import gradient_of

# What a process holds for a parameter. In any float type, the sum over the processes is still zero if nobody has a
# gradient, and infinite if somebody has a sparse one.
_NO_GRADIENT, _DENSE, _SPARSE = 0.0, 1.0, math.inf
# From this size on, two copies through a bucket take longer than a collective for the one gradient.
_LARGE_BYTES = 4 * 2**20


class Replicas:
    """The copies of one module in all processes. The strategy makes one in each process for a fit.

    All processes must call a method that communicates together. Which collective runs, and at what size, never depends
    on anything that only one process knows.
    """

    def __init__(self, module: Module, device: torch.device, bucket_bytes: int) -> None:
        self._module = module
        self._device = device
        self._bucket_bytes = bucket_bytes
        #: A flat tensor for each device and type, which all buckets use in turn.
        self._workspaces: Dict[Tuple[torch.device, torch.dtype], Tensor] = {}
        sparse = {m.weight for m in module.modules() if isinstance(m, (Embedding, EmbeddingBag)) and m.sparse}
        #: The parameters that are likely to have a dense gradient. All processes guess alike, and a miss costs time.
        self._expected_dense: Set[Tensor] = {p for p in module.parameters() if p.requires_grad and p not in sparse}

    def named_parameters(self) -> Dict[str, Tensor]:
        """Returns the module's parameters by name, without those that it tells DDP to ignore."""
        return self._replicated(self._module.named_parameters())

    def select(self, parameters: Union[Optimizer, Iterable[Tensor]]) -> List[Tensor]:
        """Returns those of the given parameters that are replicated, in the module's order."""
        if isinstance(parameters, Tensor):
            parameters = [parameters]
        given = set(parameters if isinstance(parameters, Iterable) else parameters_of(parameters))
        return [p for p in self.named_parameters().values() if p in given]

    def start_equal(self) -> None:
        """Checks that all processes have built the same model, and gives them rank 0's parameters and buffers."""
        state = self._replicated(chain(self._module.named_parameters(), self._module.named_buffers()))
        layouts = gather({name: f"{t.dtype}{list(t.shape)}" for name, t in state.items()})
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

    @torch.no_grad()
    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Replaces each parameter's gradient by its mean over the processes. A missing one counts as zero.

        Averaging twice is harmless: the part that is already common to all processes stays as it is.
        """
        if not parameters:
            return
        # The flags that say who has which gradient travel in the first bucket, not in a collective of their own.
        expected = [p for p in parameters if p in self._expected_dense and not _is_large(p)]
        first = self._split(expected)[0] if expected else []
        averages, flags = self._all_reduce(first, [_flag(gradient_of(p)) for p in parameters])
        dense = {p for p, flag in zip(parameters, flags) if _NO_GRADIENT < flag < _SPARSE}
        _store_gradients(first, averages, dense)

        sent = set(first)
        left = [p for p in parameters if p in dense and p not in sent]
        for bucket in self._split(p for p in left if not _is_large(p)):
            averages, _ = self._all_reduce(bucket)
            _store_gradients(bucket, averages, dense)
        _average_large_gradients([p for p in left if _is_large(p)])
        _average_sparse_gradients([p for p, flag in zip(parameters, flags) if flag == _SPARSE])
        self._expected_dense = (self._expected_dense - set(parameters)) | dense

    @torch.no_grad()
    def warn_if_drifted(self) -> None:
        """Warns if the parameters differ between the processes, as after an update from gradients not averaged."""
        parameters = self.named_parameters()
        sums = gather([p.abs().sum(dtype=torch.float64).item() for p in parameters.values()])
        table = torch.tensor(sums, dtype=torch.float64)
        equal = torch.isclose(table, table[0], rtol=1e-7, atol=0.0, equal_nan=True).all(dim=0).tolist()
        drifted = [name for name, is_equal in zip(parameters, equal) if not is_equal]
        if drifted and dist.get_rank() == 0:
            warnings.warn(
                f"{len(drifted)} parameter(s) differ between the processes, first `{drifted[0]}`. Something"
                " changed them by values that only one process has, such as its batch or the result of"
                " `torch.autograd.grad`. Average such values first, or assign them to `.grad` and step an optimizer.",
                stacklevel=2,
            )

    def _replicated(self, named_tensors: Iterable[Tuple[str, Tensor]]) -> Dict[str, Tensor]:
        ignored = set(getattr(self._module, "_ddp_params_and_buffers_to_ignore", ()))
        return {name: tensor for name, tensor in named_tensors if name not in ignored}

    def _split(self, tensors: Iterable[Tensor]) -> List[List[Tensor]]:
        """Returns the tensors in buckets of one device and type. Only a bucket of one tensor can exceed the cap."""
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
        """Returns a flat tensor with room for the bucket and `spare` more elements, and a view for each member."""
        kind = (bucket[0].device, bucket[0].dtype) if bucket else (self._device, torch.float32)
        device, dtype = kind
        sizes = [tensor.numel() for tensor in bucket] + [spare]
        if kind not in self._workspaces or len(self._workspaces[kind]) < sum(sizes):
            self._workspaces[kind] = torch.empty(sum(sizes), device=device, dtype=dtype)
        flat = self._workspaces[kind][: sum(sizes)]
        return flat, [piece.view(tensor.shape) for piece, tensor in zip(flat.split(sizes), bucket)]

    def _all_reduce(self, bucket: Sequence[Tensor], flags: Sequence[float] = ()) -> Tuple[List[Tensor], List[float]]:
        """Returns the bucket's mean gradients, which are valid until the next collective, and the summed flags."""
        flat, views = self._lay_out(bucket, spare=len(flags))
        for parameter, view in zip(bucket, views):
            gradient = gradient_of(parameter)
            if gradient is not None and not gradient.is_sparse:
                torch.div(gradient, dist.get_world_size(), out=view)  # before the sum, which could overflow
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


def parameters_of(optimizer: Optimizer) -> List[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _flag(gradient: Optional[Tensor]) -> float:
    if gradient is None:
        return _NO_GRADIENT
    return _SPARSE if gradient.is_sparse else _DENSE


def gather(value: Any) -> List[Any]:
    """Returns the value of each process, in the order of their ranks. All processes must call it."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _store_gradients(bucket: Sequence[Tensor], averages: Sequence[Tensor], dense: Set[Tensor]) -> None:
    """Copies the averages into the gradients of those parameters of the bucket that are in `dense`."""
    for parameter, average in zip(bucket, averages):
        if parameter in dense:
            gradient = gradient_of(parameter)
            if gradient is None:
                gradient = parameter.grad = torch.empty_like(parameter)
            gradient.copy_(average)


def _is_large(parameter: Tensor) -> bool:
    return parameter.numel() * parameter.element_size() >= _LARGE_BYTES


def _average_large_gradients(parameters: Sequence[Tensor]) -> None:
    """Averages each gradient by a collective of its own, in place if it is contiguous and shares no memory."""
    gradients = [gradient_of(parameter) for parameter in parameters]
    users = Counter(each.untyped_storage().data_ptr() for each in gradients if each is not None)
    count = dist.get_world_size()
    running = []
    copies = {}
    for parameter, gradient in zip(parameters, gradients):
        if gradient is None:
            share = copies[parameter] = parameter.new_zeros(parameter.shape)
        elif gradient.is_contiguous() and not gradient.is_conj() and users[gradient.untyped_storage().data_ptr()] == 1:
            share = gradient.div_(count)  # not an alias, which would look like a kept gradient while gloo holds it
        else:
            share = copies[parameter] = (gradient / count).contiguous()
        running.append(dist.all_reduce(share, async_op=True))
    for work in running:
        work.wait()
    _store_gradients(list(copies), list(copies.values()), set(copies))


def _average_sparse_gradients(parameters: Sequence[Tensor]) -> None:
    """Averages sparse gradients by gathering them, since NCCL has no sparse all-reduce.

    Every process adds them in the same order, and so gets the same result.
    """
    if not parameters:
        return
    own = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None and gradient.is_sparse:
            gradient = gradient.coalesce()
        own.append(None if gradient is None else gradient.cpu())
    for parameter, gradients in zip(parameters, zip(*gather(own))):
        shares = [gradient / len(gradients) for gradient in gradients if gradient is not None]
        shares.sort(key=lambda share: share.is_sparse)  # torch adds sparse to dense, but not the other way round
        parameter.grad = sum(shares[1:], shares[0]).to(parameter.device)


def average_loss(loss: Any, device: torch.device) -> Any:
    """Returns the mean loss of the processes whose closure returned one number. Any other result stays as it is."""
    is_number = isinstance(loss, float) or (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point())
    value = loss.detach() if isinstance(loss, Tensor) else loss
    totals = torch.tensor([float(value), 1.0] if is_number else [0.0, 0.0], dtype=torch.float64, device=device)
    dist.all_reduce(totals)
    if not is_number:
        return loss
    mean = (totals[0] / totals[1]).item()
    return torch.full_like(loss, mean) if isinstance(loss, Tensor) else mean

"""Makes the torch calls of a step mean on the IPU what they mean on the CPU, or refuses them."""

from typing import Any, Callable, Dict, List, Optional, Tuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..lowering.calls import function_name, is_in_place
from ..lowering.lowerer import Lowerer
from .capture import Capture, is_on_device
from .errors import NeedsValues, refusal
from .gradients import GradientFlow
from .placeholders import HostResult

IPU = torch.device("ipu", 0)
# PopTorch lets convolutions and norms follow their activation's type. For these it has no dependable rule.
_PRODUCTS = {
    "__matmul__", "__rmatmul__", "addbmm", "addmm", "addmv", "baddbmm", "bilinear", "bmm", "dot", "einsum", "gru",
    "gru_cell", "linear", "lstm", "lstm_cell", "matmul", "mm", "multi_head_attention_forward", "mv", "prelu",
    "rnn_relu", "rnn_relu_cell", "rnn_tanh", "rnn_tanh_cell", "scaled_dot_product_attention", "tensordot",
}  # fmt: skip
_LOSSES = {"binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "kl_div"}
_METADATA = {"__hash__", "__len__", "dim", "is_floating_point", "numel", "size"}
_READ_VALUES = {"__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"}

Arguments = Tuple[Any, ...]


def _find(tree: Any, found: List[Any]) -> List[Any]:
    if isinstance(tree, (Tensor, HostResult)):
        found.append(tree)
    elif isinstance(tree, (list, tuple, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            _find(item, found)
    return found


def _change(tree: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(tree, Tensor):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)(_change(item, change) for item in tree)
    return {key: _change(item, change) for key, item in tree.items()} if type(tree) is dict else tree


def _is_cpu(value: Any) -> bool:
    return isinstance(value, (str, torch.device)) and str(value).startswith("cpu")


class StepFunctions(TorchFunctionMode):
    def __init__(
        self, capture: Capture, lowerer: Lowerer, twins: Dict[int, Tensor], precision: str, training: bool
    ) -> None:
        """``twins`` has the device's tensor for the identity of each of the module's weights."""
        super().__init__()
        self._capture, self._twins, self._precision, self._lowerer = capture, twins, precision, lowerer
        self._from_batch: Dict[int, Tensor] = {}
        self.gradients = GradientFlow(list(twins.values()), training, lowerer)
        self.has_stepped = False  #: in manual optimization

    def mark_from_batch(self, tensors: List[Tensor]) -> None:
        self._from_batch.update({id(tensor): tensor for tensor in tensors})

    def depends_on_batch(self, value: Any) -> bool:
        return id(value) in self._from_batch or isinstance(value, HostResult)

    def __torch_function__(
        self, func: Callable, types: Any, args: Arguments = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        operands = _find((args, kwargs), [])
        if any(isinstance(operand, HostResult) for operand in operands):
            return self._capture.defer(func, args, kwargs)
        if any(id(operand) in self._twins for operand in operands):  # reached past the module, as through a list
            args, kwargs = _change((args, kwargs), lambda tensor: self._twins.get(id(tensor), tensor))
            operands = _find((args, kwargs), [])
        if not any(map(is_on_device, operands)):
            return func(*args, **kwargs)
        result = self._on_device(func, name, args, kwargs, operands)
        if any(map(self.depends_on_batch, operands)):
            self.mark_from_batch(_find(result, [operands[0]] if name == "__setitem__" else []))
        return result

    def _on_device(self, func: Callable, name: str, args: Arguments, kwargs: Any, operands: List[Tensor]) -> Any:
        gradients = self.gradients
        gradients.refuse_own_gradients(name, operands)
        if name in _READ_VALUES or (name == "__format__" and args[0].dim() == 0):
            raise NeedsValues(f"`{name}` needs the values of a tensor.")
        if name in ("__repr__", "__format__"):
            return f"tensor(<on the IPU>, size={tuple(args[0].shape)})"
        if name in ("data", "detach"):
            return gradients.detached(args[0])
        if getattr(func, "__self__", None) is Tensor.data:
            return self._on_device(Tensor.copy_, "copy_", (gradients.detached(args[0]), args[1].detach()), {}, operands)
        if name == "requires_grad_" or (name == "__set__" and func.__self__ is Tensor.requires_grad):  # type: ignore
            with torch._C.DisableTorchFunction():  # PopTorch ignores the flag, so `gradients` detaches what is frozen
                return func(*args, **kwargs)
        if getattr(func, "__name__", "") in ("__get__", "__set__") and name not in ("T", "mT"):
            return func(*args, **kwargs)
        if name == "cpu":  # whatever the host gets to see is on the CPU anyway
            return args[0]

        args, kwargs = self._prepared(name, args, kwargs, operands)
        result = func(*args, **kwargs) if name in _METADATA else self._lowerer.call(func, args, kwargs)
        if self.has_stepped and _find(result, []) and any(id(operand) in gradients.trained for operand in operands):
            raise refusal(
                "The step uses a weight after `optimizer.step()`. On the IPU the update comes last, so this would see"
                " the old value. Move it before the step, or into `on_train_batch_end`."
            )
        return gradients.result(name, _find((args, kwargs), []), result)

    def _prepared(self, name: str, args: Arguments, kwargs: Any, operands: List[Tensor]) -> Tuple[Arguments, Any]:
        if name == "to" and is_on_device(args[0]):
            args = tuple(IPU if _is_cpu(arg) else arg for arg in args)
            kwargs = {key: IPU if _is_cpu(value) else value for key, value in kwargs.items()}
        in_place = is_in_place(name, kwargs)
        targets, others = (args[:1], args[1:]) if in_place else ((), args)
        for target in _find(targets, []):
            if not is_on_device(target):
                raise refusal(
                    "The step writes into a tensor that is on the host. Register it as a buffer, or create it with"
                    " `device=self.device`."
                )
            self.gradients.check_write(target, name)
        dtype = self._common_dtype(name, operands)

        def prepare(tensor: Tensor) -> Tensor:
            if not is_on_device(tensor):
                tensor = tensor if name == "ctc_loss" else tensor.detach().to(IPU)
            tensor = self.gradients.operand(tensor)
            needs_cast = dtype is not None and tensor.is_floating_point()
            return self._lowerer.call(Tensor.to, (tensor, dtype), {}) if needs_cast else tensor

        others, kwargs = _change((others, kwargs), prepare)
        return (*targets, *others), kwargs

    def _common_dtype(self, name: str, operands: List[Tensor]) -> Optional[torch.dtype]:
        if self._precision == "32-true":
            return None
        is_mixed = len({operand.dtype for operand in operands if operand.is_floating_point()}) > 1
        if name in _LOSSES or (name.endswith("_loss") and name != "identity_loss"):
            return torch.float if is_mixed or self._precision == "16-mixed" else None
        return torch.half if is_mixed and name in _PRODUCTS else None

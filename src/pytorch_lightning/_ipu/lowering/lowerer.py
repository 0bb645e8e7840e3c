"""Runs a step's torch calls inside PopTorch's trace, each in a form that it gets right."""

from typing import Any, Callable, Collection, Dict, Set

import torch
import torch.nn.functional as F
from torch import Tensor

from ...utilities.exceptions import MisconfigurationException
from . import arithmetic, indexing, layers, losses, selection
from .calls import Arguments, Keywords, bound, function_name, is_in_place, map_tensors, tensors_in
from .stages import Stages
from .views import VIEW_FUNCTIONS, Views

Rewrite = Callable[[Callable, Arguments, Keywords], Any]

_CHANGE_NO_VALUES = {"detach_", "requires_grad_", "share_memory_", "squeeze_", "t_", "transpose_", "unsqueeze_"}


def _each(names: str, rewrite: Rewrite) -> Dict[str, Rewrite]:
    return dict.fromkeys(names.split(), rewrite)


_REWRITES: Dict[str, Rewrite] = {
    **_each("__truediv__ __div__ div divide true_divide", lambda _, args, kwargs: arithmetic.divide(*args, **kwargs)),
    **_each("__rtruediv__ __rdiv__", lambda _, args, __: arithmetic.divide(*args[::-1])),
    **_each("__floordiv__ floor_divide", lambda _, args, kwargs: arithmetic.floor_divide(*args, **kwargs)),
    **_each("__rfloordiv__", lambda _, args, __: arithmetic.floor_divide(*args[::-1])),
    **_each(arithmetic.REAL_FUNCTIONS, lambda func, args, kwargs: func(*map(arithmetic.real, args), **kwargs)),
    **_each("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d", layers.convolution),
    **_each("pad", layers.pad),
    **_each("cross_entropy nll_loss", losses.spelled_out),
}
_REWRITES_FOR_TRAINING: Dict[str, Rewrite] = {
    **_each("max median min sort topk", selection.values_by_gather),
    **_each("lstm", selection.lstm_with_all_gradients),
}
_PLAIN_DIVISIONS = {
    "__idiv__": "div", "__ifloordiv__": "floor_divide", "__itruediv__": "div", "div_": "div", "divide_": "div",
    "floor_divide_": "floor_divide",
}  # fmt: skip


class Lowerer:
    """The tensors that it takes and gives are handles. Only :meth:`read` gives one that PopTorch may be shown."""

    def __init__(self, weights: Dict[str, Tensor], training: bool, stages: Stages, own_norms: Collection[str]) -> None:
        """``own_norms`` names the running means that we update ourselves."""
        self._names = {id(tensor): name for name, tensor in weights.items() if tensor.is_floating_point()}
        self._weights, self._training, self._stages, self._own_norms = weights, training, stages, own_norms
        self._views = Views()
        self._rewrites = {**_REWRITES, **(_REWRITES_FOR_TRAINING if training else {})}
        self._normalized: Set[str] = set()
        self.needs_own_norms: Set[str] = set()
        self.changed: Set[str] = set()  #: the weights that the step itself changes

    def read(self, tensor: Tensor) -> Tensor:
        return self._views.read(self._placed(tensor))

    def _placed(self, tensor: Tensor) -> Tensor:
        name = self._names.get(id(tensor))
        if name is None:
            return tensor
        operand = self._stages.operand(name, self._weights[name])
        self._names[id(operand)] = name
        return operand

    def call(self, func: Callable, args: Arguments, kwargs: Keywords) -> Any:
        name = function_name(func)
        if kwargs.get("out") is not None:
            result = self.call(func, args, {key: value for key, value in kwargs.items() if key != "out"})
            for target, value in zip(tensors_in(kwargs["out"]), tensors_in(result)):
                self._assign(target, self.read(value))
            return kwargs["out"]
        if name == "__setitem__":
            return self._set_item(*args)
        if is_in_place(name, kwargs) and name not in _CHANGE_NO_VALUES and args:
            return self._change(func, name, args, kwargs)
        if name in VIEW_FUNCTIONS and args and func is not F.unfold and self._may_view(name, args):
            make = indexing.get if name == "__getitem__" else func
            return self._views.derive(self._placed(args[0]), lambda source: make(source, *args[1:], **kwargs))
        if func is F.batch_norm:
            return self._batch_norm(args, kwargs)
        handles = tensors_in((args, kwargs))
        args, kwargs = map_tensors((args, kwargs), self.read)
        rewrite = self._rewrites.get(name) if args else None
        result = func(*args, **kwargs) if rewrite is None else rewrite(func, args, kwargs)
        # A call may give back its operand, as `x.float()` does.
        return next((handle for handle, used in zip(handles, tensors_in((args, kwargs))) if used is result), result)

    @staticmethod
    def _may_view(name: str, args: Arguments) -> bool:
        return name != "__getitem__" or indexing.is_basic(args[1])

    def _change(self, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Tensor:
        target = args[0]
        others, kwargs = map_tensors((args[1:], kwargs), self.read)
        if name == "copy_":
            self._assign(target, others[0])
        elif name in _PLAIN_DIVISIONS:
            self._assign(target, _REWRITES[_PLAIN_DIVISIONS[name]](func, (self.read(target), *others), kwargs))
        else:
            self._write(target, lambda value: func(value, *others, **kwargs))
        return target

    def _assign(self, target: Tensor, source: Tensor) -> None:
        """PopTorch's ``copy_`` does not broadcast."""
        extra = max(source.dim() - target.dim(), 0)
        self._write(target, lambda value: value.copy_(source.reshape(source.shape[extra:]).expand(value.shape)))

    def _set_item(self, tensor: Tensor, index: Any, value: Any) -> None:
        first, second = indexing.split(map_tensors(index, self.read))
        view = self._views.derive(self._placed(tensor), lambda source: indexing.get(source, first))
        if not isinstance(value, Tensor):
            value = torch.full((), value + 0, dtype=tensor.dtype, device=tensor.device)  # PopTorch takes no bool
        value = self.read(value)
        if second is not None:
            self._write(view, lambda whole: whole.__setitem__(second, value))
        elif view.numel():
            self._assign(view, value)

    def _write(self, target: Tensor, change: Callable[[Tensor], Any], is_own: bool = False) -> None:
        target = self._placed(target)
        self._views.write(target, change)
        root = self._views.root(target)
        name = self._names.get(id(root))
        if name is None:
            return
        if not root.dim():  # PopTorch gives a loss the shape (1,), and would store that
            root.copy_(root.reshape(()))
        if not is_own:
            self.changed.add(name)
        if not self._stages.store(name, self._weights[name]):
            raise MisconfigurationException(
                f"The step changes `{name}` on another IPU than the one that first uses it, and a pipeline keeps each"
                " buffer on one. Use and change it in layers of the same IPU, or give each a buffer of its own."
            )

    def _batch_norm(self, args: Arguments, kwargs: Keywords) -> Tensor:
        given = map_tensors(bound(F.batch_norm, args, kwargs), self.read)
        if not given["training"]:
            return layers.normalized_with_running_statistics(given) if self._training else F.batch_norm(**given)
        if given["running_mean"] is None:
            return F.batch_norm(**given)
        name = self._names.get(id(given["running_mean"]), "")
        if not name or name in self._own_norms:
            store = lambda running, value: self._write(running, lambda old: old.copy_(value), is_own=True)
            return layers.normalized_with_own_update(given, store)
        if name in self._normalized or not self._training:
            self.needs_own_norms.add(name)
        self._normalized.add(name)
        return F.batch_norm(**given)

"""What the step's Python holds in place of values that exist only when a batch runs."""

import operator
from typing import Any, Callable, Dict, NoReturn, Set, Tuple

import torch
from torch import Tensor

from ..data.trees import Leaf
from .errors import refusal


class Placeholder(Leaf):
    pass


class Output(Placeholder):
    """One of the device's results."""

    def __init__(self, index: int) -> None:
        self.index = index


class BatchLeaf(Placeholder):
    """A part of the batch that stays on the host. The step can pass it on, but not use it."""

    def __init__(self, position: int, kind: type) -> None:
        self.position, self._kind = position, kind

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(
            f"The step uses a `{self._kind.__name__}` from the batch, and only tensors reach the IPU. Convert it in"
            " the data set, or return it and use it in a batch-end hook."
        )

    __array__ = __getitem__ = __len__ = __str__ = __fspath__ = __eq__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()


class BatchText(str, Placeholder):
    """A string of the batch. If the step only passes it on, it may change; any other use fixes it in the program."""

    position: int
    _used: Set[int]

    @classmethod
    def of(cls, text: str, position: int, used: Set[int]) -> "BatchText":
        traced = cls(text)
        traced.position, traced._used = position, used
        return traced


def _noting_use(function: Callable) -> Callable:
    def method(text: BatchText, *args: Any, **kwargs: Any) -> Any:
        for each in (text, *args):
            if isinstance(each, BatchText):
                each._used.add(each.position)
        return function(str.__str__(text), *args, **kwargs)

    return method


_TEXT_OPERATORS = "add contains eq format ge getitem gt hash iter le len lt mod mul ne repr rmod rmul str"
for _name in [name for name in vars(str) if not name.startswith("_") and name != "maketrans"]:
    setattr(BatchText, _name, _noting_use(getattr(str, _name)))
for _name in _TEXT_OPERATORS.split():
    setattr(BatchText, f"__{_name}__", _noting_use(getattr(str, f"__{_name}__")))
for _name, _function in {"int": int, "float": float, "radd": lambda text, other: other + text}.items():
    setattr(BatchText, f"__{_name}__", _noting_use(_function))  # type: ignore[arg-type]


Defer = Callable[[Callable, Tuple[Any, ...], Dict[str, Any]], "HostResult"]


class HostResult(Placeholder):
    """The result of a call that the host makes after the device has run, such as a metric's value."""

    def __init__(self, defer: Defer) -> None:
        self._defer = defer

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise refusal("A metric's value from an earlier step was used: it exists only in the step that computes it.")

    def __getattr__(self, name: str) -> Callable:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self._defer(_call_method, (self, name, *args), kwargs)

    def __bool__(self) -> NoReturn:
        raise refusal(
            "The step needs the value of a torchmetrics object, which the host computes only after the IPU has run."
            " Log or return the value, and use it in a batch-end hook."
        )

    __float__ = __int__ = __iter__ = __bool__


def _call_method(owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _deferring(function: Callable, reflected: bool = False) -> Callable:
    return lambda *operands: operands[0]._defer(function, operands[::-1] if reflected else operands, {})


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(HostResult, f"__r{_name}__", _deferring(getattr(operator, _name), reflected=True))
for _name in ("add", "sub", "mul", "truediv", "pow", "neg", "abs", "getitem", "lt", "le", "gt", "ge"):
    setattr(HostResult, f"__{_name}__", _deferring(getattr(operator, _name)))


class LiveNumber(Tensor):
    """A Python number that changes, as an input of the device. Looking it up in a set or dictionary would miss."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __hash__(self) -> NoReturn:
        raise refusal(
            "The step looks up `batch_idx`, `global_step` or another changing number in a set or dictionary, but on"
            " the IPU it is a tensor. Compare it with `==` inside `torch.where`, or move the code to a hook."
        )

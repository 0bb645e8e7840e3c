"""What a row of the operator table is, and what it gets to see of a call."""

from enum import Enum, auto
from typing import Any, Callable, Container, Dict, NamedTuple, Optional, Tuple

from torch._ops import OpOverload

from .recorder import bound_arguments


class Verdict(Enum):
    REFUSED = auto()  #: PopTorch raises while it traces, and so does the emulator
    UNTRACEABLE = auto()  #: it raises while it traces, even if the result is constant or unused
    FAILS = auto()  #: it fails when it lowers what is left after folding constants and dropping unused code
    WRONG = auto()  #: it computes something else


def arguments_of(op: OpOverload, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Dict[str, Any]:
    """By their names in the schema, with its defaults."""
    return {**{each.name: each.default_value for each in op._schema.arguments}, **bound_arguments(op, args, kwargs)}


class Call:
    """Its arguments are its attributes, and those that it lacks are ``None``. ``x`` is the first of them."""

    def __init__(self, name: str, given: Dict[str, Any], result: Any) -> None:
        self.name, self.given, self.result = name, given, result
        self.is_in_place = False
        self.from_host: Container[int] = ()  #: the identities of the graph's inputs and weights

    @classmethod
    def of_operator(cls, op: OpOverload, args: Tuple[Any, ...], kwargs: Dict[str, Any], result: Any = None) -> "Call":
        """An in-place operator goes by the name of its plain form."""
        name = op.__name__.split(".")[0]
        plain = name.replace("__i", "__") if name.endswith("__") else name.rstrip("_")
        call = cls(plain, arguments_of(op, args, kwargs), result)
        call.is_in_place = plain != name
        return call

    @property
    def x(self) -> Any:
        return next(iter(self.given.values()), None)

    def is_given(self, name: str) -> bool:
        """Whether this argument is an input or a weight itself, and not computed."""
        return id(self.given[name]) in self.from_host

    def __getattr__(self, name: str) -> Any:
        return self.given.get(name)


class Form(NamedTuple):
    operators: str
    verdict: Verdict
    what: str  #: follows "PopTorch", with ``{}`` for the operator
    way_out: str
    when: Callable[[Call], Any] = lambda call: True  #: sees shapes, types and Python values
    instead: Optional[Callable[[Call], Any]] = None  #: computes PopTorch's wrong result
    only_for_values: Optional[Callable[[Call], Any]] = None  #: for a fault that takes certain data; asked at each run
    only_in_gradient: bool = False  #: the fault needs a gradient to flow through the call
    only_if_used: Optional[int] = None  #: the fault needs this result of the call to be used

    def describe(self, operator: str) -> str:
        return self.what.format(f"aten::{operator}")

    def named(self, operator: str) -> "Form":
        return self._replace(what=self.describe(operator))

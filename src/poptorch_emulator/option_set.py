"""Named, typed values that can be frozen: the base of ``Options`` and of its groups."""

from copy import deepcopy
from typing import Any, Dict, Iterator, Optional, TypeVar

T = TypeVar("T", bound="Freezable")


def assert_type(name: str, value: Any, expected: type) -> None:
    assert isinstance(value, expected), f"{name} must be of type {expected.__name__}, but it is {value!r}."


class Freezable:
    """Refuses changes once an executor or a loader depends on it. Deep copies start unfrozen."""

    _is_frozen = False

    def checkIsFrozen(self, option: Optional[str] = None) -> None:
        if self._is_frozen and option != "_is_frozen":
            raise AttributeError(
                "Can't modify frozen Options: a model or a DataLoader already uses them. Set every option first, or"
                " change a copy from `options.clone()`."
            )

    def _freeze(self) -> None:
        for part in self._parts():
            part._is_frozen = True

    def _unfreeze(self) -> None:
        for part in self._parts():
            part._is_frozen = False

    def _parts(self) -> Iterator["Freezable"]:
        yield self
        yield from (value for value in list(vars(self).values()) if isinstance(value, Freezable))

    def __deepcopy__(self: T, memo: Dict[int, Any]) -> T:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(deepcopy(vars(self), memo), _is_frozen=False)
        return twin


class OptionSet(Freezable):
    """Its values read as attributes, and each keeps the type of its first value.

    Subclasses set their private attributes before they call ``__init__``; after it, a new name is taken for a typo.
    """

    def __init__(self, **default_values: Any) -> None:
        self._is_frozen = False
        self._values = default_values

    def exists(self, option: str) -> bool:
        return option in self._values

    def set(self, **kwargs: Any) -> None:
        self.checkIsFrozen()
        for name in kwargs:
            assert self.exists(name), f"Invalid option {name}. Choose from: {', '.join(self._values)}."
        self.createOrSet(**kwargs)

    def createOrSet(self, **kwargs: Any) -> None:
        self.checkIsFrozen()
        for name, value in kwargs.items():
            if self.exists(name):
                assert_type(name, value, type(self._values[name]))
            self._values[name] = value

    def deleteIfExists(self, option: str) -> None:
        self._values.pop(option, None)

    def update(self, other: Dict[str, Any]) -> Dict[str, Any]:
        """Adds these values to ``other``, which is the opposite direction to ``dict.update``."""
        clashes = sorted(self._values.keys() & other.keys())
        assert not clashes, f"{', '.join(clashes)}: set both directly and through _Popart. Remove one of the two."
        other.update(self._values)
        return other

    def toDict(self) -> Dict[str, Any]:
        return dict(self._values)

    def __call__(self, option: str) -> Any:
        return getattr(self, option)

    def __getattr__(self, name: str) -> Any:
        # Unpickling asks for attributes before there are any values.
        values = vars(self).get("_values", {})
        if name not in values:
            raise AttributeError(f"Invalid attribute {name}: {type(self).__name__} has no such option, or it is unset.")
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self.checkIsFrozen(name)
        if not name.startswith("_"):
            self.set(**{name: value})
        elif "_values" not in vars(self) or name in vars(self) or name == "__class__":
            object.__setattr__(self, name, value)
        else:
            raise AttributeError(f"Invalid private attribute {name}. Choose from: {', '.join(vars(self))}.")

    def __repr__(self) -> str:
        return describe(self, self._values)


def describe(owner: object, values: Dict[str, Any]) -> str:
    return f"{type(owner).__name__}({', '.join(f'{name}={value!r}' for name, value in values.items())})"

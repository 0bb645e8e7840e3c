"""Keeps each weight on one IPU of a pipeline, which can copy activations but no weights."""

from typing import Callable, Dict, Hashable, NamedTuple, Set

from torch import Tensor


class Sharing(NamedTuple):
    """What to do about the weights that an earlier trace has found in the wrong places."""

    may_add_stages: bool = True
    passed_on: frozenset = frozenset()  #: the weights that later stages get as activations


class Stages:
    def __init__(self, sharing: Sharing, place: Callable[[], Hashable], begin_stage: Callable[[int], None]) -> None:
        """``place`` tells the IPU that is active, or else the block."""
        self._sharing, self._place, self._begin_stage = sharing, place, begin_stage
        self._homes: Dict[str, Hashable] = {}
        self._copies: Dict[str, Tensor] = {}
        self.astray: Set[str] = set()  #: the weights that have to be passed on, but were not
        self.followed: Set[str] = set()  #: those for which a stage was added

    def operand(self, name: str, weight: Tensor) -> Tensor:
        home = self._homes.setdefault(name, self._place())
        if name in self._sharing.passed_on:
            if name not in self._copies:
                self._copies[name] = weight.neg().neg()  # PopART would remove a plain copy
            return self._copies[name]
        if home != self._place():
            if weight.requires_grad and self._sharing.may_add_stages and isinstance(home, int):
                self._begin_stage(home)
                self.followed.add(name)
            else:
                self.astray.add(name)
        return weight

    def store(self, name: str, weight: Tensor) -> bool:
        """After a change to the weight's operand. Tells whether that can reach the weight from here."""
        if name in self._copies:
            weight.copy_(self._copies[name])
        elif self._place() != 0:  # PopTorch detaches what is not trained on IPU 0, unless we hand it an activation
            self.astray.add(name)
        return self._homes[name] == self._place()

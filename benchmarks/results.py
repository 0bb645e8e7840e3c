"""A measured figure and its target."""

import statistics
from typing import Mapping, NamedTuple, Optional, Sequence

#: A cost on the host, which a real IPU would see too.
HOST = "host"
#: A figure that includes the emulated device, and says nothing about an IPU.
EMULATOR = "emulator"


class Target(NamedTuple):
    bound: float
    is_upper: bool

    def is_met_by(self, value: float) -> bool:
        return value <= self.bound if self.is_upper else value >= self.bound


def at_most(bound: float) -> Target:
    return Target(bound, is_upper=True)


def at_least(bound: float) -> Target:
    return Target(bound, is_upper=False)


class Result(NamedTuple):
    label: str
    scope: str
    #: One value for each round. Empty if nothing could be measured, and then the note says why.
    values: Sequence[float]
    target: Optional[Target] = None
    note: str = ""
    unit: str = "x"

    @property
    def median(self) -> float:
        return statistics.median(self.values)


def medians(figures: Mapping[str, Sequence[float]], unit: str, scale: float = 1) -> str:
    """The absolute figures behind a ratio."""
    return ", ".join(f"{name} {number(statistics.median(each) * scale)} {unit}" for name, each in figures.items())


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

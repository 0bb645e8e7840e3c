"""Which micro-batches of an epoch form which device call, and which of them training has to leave out."""

from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional

from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_warn
from ..options import Geometry

_Rounds = Callable[[Iterator[Any]], Iterator[List[Any]]]


@dataclass
class Survey:
    """What is known about a loader before its first epoch."""

    length: Optional[int] = None
    sizes: Optional[Dict[int, int]] = None  #: how many micro-batches have each number of samples
    batch_size: Optional[int] = None
    samples: Optional[int] = None  #: also those that `drop_last` leaves out
    drop_last: bool = False
    can_measure: bool = False  #: whether an item's number of samples can be told for certain


class Selection:
    def __init__(self, survey: Survey, geometry: Geometry, training: bool, rank: int, processes: int) -> None:
        self.survey, self._geometry, self._training = survey, geometry, training
        self._rank, self._processes = rank, processes
        self._parts = geometry.micro_batches
        self._full_size: Optional[int] = None  # set if one micro-batch is short, and is left out
        self._has_warned = survey.drop_last
        self.length = survey.length
        if survey.length is not None:
            self.length = self._plan_training(survey.length) if training else self._plan_evaluation(survey.length)

    def _plan_evaluation(self, length: int) -> int:
        return -(-len(range(self._rank, length, self._processes)) // self._parts)

    def _plan_training(self, length: int) -> int:
        per_step, sizes = self._parts * self._processes, self.survey.sizes or {}
        full = max(sizes, default=0)
        short = [size for size in sizes if size < full]
        has_one_short = sum(sizes[size] for size in short) == 1
        if has_one_short:
            self._full_size, length = full, length - 1
        elif short and per_step > 1:
            raise MisconfigurationException(
                f"The training batches have different sizes ({sorted(sizes)[:8]}), but the micro-batches of one"
                f" device call ({self._geometry}) need one shape. Make the batch sampler drop or fill up short batches."
            )
        steps = length // per_step
        available = self.survey.samples or sum(size * count for size, count in sizes.items()) or length
        if steps == 0 and available:
            self._refuse_small_data_set(self.survey.batch_size or full or None, available)
        left_over = length - steps * per_step
        if sizes:
            self.warn_of_dropped(left_over * full + sum(short) * has_one_short, "samples")
        else:
            self.warn_of_dropped(left_over, "batches")
        return steps

    def _refuse_small_data_set(self, batch_size: Optional[int], available: int) -> None:
        geometry = self._geometry
        factors = {
            "batch size": batch_size or 1,
            "device iterations": geometry.device_iterations,
            "accumulation": geometry.accumulation,
            "replicas": geometry.input_groups,
            "processes": self._processes,
        }
        shown = {name: factor for name, factor in factors.items() if factor > 1}
        needed = (batch_size or 1) * self._parts * self._processes
        raise MisconfigurationException(
            f"The training data cannot fill one device call: {'·'.join(map(str, shown.values()))} = {needed} >"
            f" {available} {'samples' if batch_size else 'batches'} ({' · '.join(shown)}). Lower one of these factors."
        )

    def warn_of_dropped(self, count: int, unit: str) -> None:
        if count and not self._has_warned:
            self._has_warned = True
            rank_zero_warn(
                f"Training drops {count} {unit} in every epoch: they do not fill a last device call ({self._geometry}"
                " micro-batches). Shuffle so that they differ between epochs. `drop_last=True` silences this."
            )

    @property
    def leaves_a_process_idle(self) -> bool:
        return 0 < (self.survey.length or 0) < self._processes

    @property
    def per_round(self) -> int:
        return self._parts * self._processes

    def groups(self, items: Iterable[Any], size_of: Callable[[Any], int]) -> Iterator[List[Any]]:
        """This process's micro-batches, a device call's at a time."""
        return self._groups(iter(items), size_of, self._rounds)

    def _rounds(self, items: Iterator[Any]) -> Iterator[List[Any]]:
        """The micro-batches that the processes divide among them for one device call."""
        return iter(lambda: list(islice(items, self.per_round)), [])

    def _groups(self, items: Iterator[Any], size_of: Callable[[Any], int], rounds: _Rounds) -> Iterator[List[Any]]:
        if not self._training:
            return filter(None, (batches[self._rank :: self._processes] for batches in rounds(items)))
        if self.length is None:
            return self._streamed_training_groups(items, size_of, rounds)
        return islice(self._complete_groups(rounds(self._without_short_batch(items, size_of)), []), self.length)

    def _without_short_batch(self, items: Iterator[Any], size_of: Callable[[Any], int]) -> Iterator[Any]:
        full = self._full_size
        if full is None or not self.survey.can_measure:
            return items
        return _without_first(items, lambda item: size_of(item) < full)

    def _complete_groups(self, rounds: Iterator[List[Any]], left_over: List[Any]) -> Iterator[List[Any]]:
        for batches in rounds:
            if len(batches) < self.per_round:
                left_over += batches
                return
            yield batches[self._rank :: self._processes]

    def _streamed_training_groups(
        self, items: Iterator[Any], size_of: Callable[[Any], int], rounds: _Rounds
    ) -> Iterator[List[Any]]:
        left_over: List[Any] = []
        steps = 0
        for group in self._complete_groups(rounds(without_short_tail(items, size_of, left_over)), left_over):
            steps += 1
            yield group
        samples = sum(map(size_of, left_over))
        if steps == 0 and left_over:
            self._refuse_small_data_set(max(map(size_of, left_over)), samples)
        self.warn_of_dropped(samples, "samples")


def _without_first(items: Iterator[Any], matches: Callable[[Any], bool]) -> Iterator[Any]:
    yield from takewhile(lambda item: not matches(item), items)
    yield from items


# Each worker of a loader ends on a short batch of its own. A longer run of short batches is no tail.
_LONGEST_TAIL = 64


def without_short_tail(items: Iterator[Any], size_of: Callable[[Any], int], tail: List[Any]) -> Iterator[Any]:
    full = None
    for item in items:
        full = full or size_of(item)
        tail.append(item)
        if size_of(item) >= full or len(tail) > _LONGEST_TAIL:
            yield from tail
            tail.clear()

"""Has a loader's workers make many batches for each task, while the device runs and the main process cannot.

Each worker makes the batches that it would have made, in the same order, so all random numbers stay the same. Their
tensors arrive side by side in one shared memory, which takes the main process one transfer and no copy.
"""

import os
import shutil
from collections import UserDict, deque
from functools import partial
from itertools import count, islice
from typing import Any, Callable, Deque, Dict, Hashable, Iterator, List, NamedTuple, Optional

import torch
from torch import Tensor
from torch.utils.data import DataLoader, MapDataPipe, default_collate, get_worker_info

from ..base import private, trees
from ..base.storages import storage_id
from ..base.tensors import bytes_of
from .feeds import is_indexed
from .halving import halved_batch
from .iterators import continued
from .orders import has_own_generator, has_plain_order
from .tables import TableFetcher, is_table

_MOST_BYTES = 2**31  # of all batches that are under way
_SHARED_MEMORY = "/dev/shm"


class Grouping(NamedTuple):
    """What a stage's loop asks of the workers for one pass over the loader."""

    size: int  #: how many batches it would like at a time
    batches: float  #: how many it is going to take
    halves: bool  #: whether it wants them in float16
    may_end_early: bool  #: whether a hook may cut the pass short


def can_group(loader: Any) -> bool:
    """Tells whether the loader has workers that can run further ahead without anybody noticing."""
    if not (is_indexed(loader) and loader.num_workers and has_plain_order(loader)) or has_own_generator(loader):
        return False
    return not (loader.timeout or isinstance(loader.dataset, MapDataPipe) or private.has_own_workers(loader))


# In a worker


class _Task(NamedTuple):
    """The work that one worker is given at a time."""

    batches: List[List[int]]  #: the indices of each batch's samples
    halves: bool  #: whether to cast the batches to float16


class _Row(NamedTuple):
    """Takes the place of a tensor in a packed batch, and says where in the group's columns the tensor lies."""

    column: int
    row: int


class _Group(NamedTuple):
    """The result of one task, which a worker sends to the main process."""

    batches: List[Any]
    columns: List[Tensor]  #: the tensors that each ``_Row`` in the batches refers to
    error: Any  #: the wrapped exception of the batch that has ended the task early, or ``None``


def _replace(node: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Returns the batch with ``change`` applied to each item of exactly this type.

    It looks only into the usual containers of a batch. Any other object goes to the main process as it always does.
    """
    if type(node) is kind:
        return change(node)
    if type(node) in (list, tuple):
        return type(node)([_replace(each, kind, change) for each in node])
    if type(node) is dict:
        return {key: _replace(each, kind, change) for key, each in node.items()}
    if isinstance(node, UserDict):
        return trees.rebuild(node, tuple(node.data), [_replace(each, kind, change) for each in node.data.values()])
    return node


class _GroupMaker:
    """The data set of the inner loader, which runs in the workers. Its indices are tasks, and its items groups."""

    def __init__(self, loader: DataLoader) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn

    def __getitem__(self, task: _Task) -> _Group:
        is_packed_anyway = self._collate is default_collate and len(task.batches) > 1
        collate = _collate_unshared if is_packed_anyway else self._collate
        fetcher = private.MapFetcher(self._dataset, True, collate, False)
        if is_table(self._dataset, self._collate):
            fetcher = TableFetcher(fetcher)
        batches = []
        error = None
        try:
            for indices in task.batches:
                batch = fetcher.fetch(indices)
                batches.append(_in_float16(batch) if task.halves else batch)
        except Exception:
            error = private.WorkerError(where=f"in DataLoader worker process {get_worker_info().id}")  # type: ignore[union-attr]
        return _Group(batches, [], error) if len(batches) < 2 else _packed(batches, error)

    def prepare_worker(self, users_own: Optional[Callable[[int], None]], worker_id: int) -> None:
        """Shows the user's code its own data set in ``get_worker_info``, and calls its ``worker_init_fn``."""
        object.__setattr__(get_worker_info(), "dataset", self._dataset)  # the class forbids assignments
        if users_own is not None:
            users_own(worker_id)


def _collate_unshared(samples: List[Any]) -> Any:
    """Collates as ``default_collate`` does, but into ordinary memory.

    In a worker, ``default_collate`` would get shared memory from the system for each tensor of each batch.
    """
    rules = {**private.collate_rules, Tensor: lambda tensors, **_: torch.stack(tensors)}
    return private.collate(samples, collate_fn_map=rules)


def _in_float16(batch: Any) -> Any:
    try:
        return halved_batch(batch)
    except ValueError:  # the main process tells the user
        return batch


def _packed(batches: List[Any], error: Any) -> _Group:
    """Returns a group in which the tensors of one position, shape and type are stacked into one column."""
    numbers: Dict[Hashable, int] = {}
    columns: List[List[Tensor]] = []

    def pack(positions: Iterator[int], tensor: Tensor) -> Any:
        if tensor.layout is not torch.strided or tensor.requires_grad or not tensor.is_contiguous() or vars(tensor):
            return tensor
        column = numbers.setdefault((next(positions), tensor.shape, tensor.dtype), len(columns))
        if column == len(columns):
            columns.append([])
        columns[column].append(tensor)
        return _Row(column, len(columns[column]) - 1)

    packed = [each if _has_aliases(each) else _replace(each, Tensor, partial(pack, count())) for each in batches]
    return _Group(packed, list(map(default_collate, columns)), error)


def _has_aliases(batch: Any) -> bool:
    """Tells whether two tensors of the batch share memory, which packing would undo."""
    tensors = trees.tensors_of(batch)
    return len(set(map(storage_id, tensors))) < len(tensors)


def _prepare_worker(users_own: Optional[Callable[[int], None]], worker_id: int) -> None:
    get_worker_info().dataset.prepare_worker(users_own, worker_id)  # type: ignore[union-attr]


def _unchanged(group: _Group) -> _Group:
    return group


# In the main process


class _Tasks:
    """The sampler of the inner loader. Each task holds the next batches that its worker would have made anyway."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self.grouping: Optional[Grouping] = None
        self.most_per_task = 1  #: how many batches a task may have, for all tasks under way to fit the shared memory

    def __iter__(self) -> Iterator[_Task]:
        return self._rounds(continued(iter(self._loader.batch_sampler)))  # type: ignore[arg-type]

    def _rounds(self, order: Iterator[List[int]]) -> Iterator[_Task]:
        workers, position = self._loader.num_workers, 0
        while True:
            batches = list(islice(order, workers * self._per_task(position)))
            if not batches:
                return
            for worker in range(min(workers, len(batches))):
                yield _Task(batches[worker::workers], self.grouping is not None and self.grouping.halves)
            position += len(batches)

    def _per_task(self, position: int) -> int:
        """Returns how many batches each worker's next task has, after ``position`` batches of the pass.

        Beyond the loop's last batch, persistent workers must make as many batches as without grouping, since each batch
        moves their random generators.
        """
        if self.grouping is None or (self.grouping.may_end_early and self._loader.persistent_workers):
            return 1
        wanted = min(self.grouping.size - position % self.grouping.size, self.grouping.batches - position)
        return max(1, min(self.most_per_task, int(wanted) // self._loader.num_workers))


class GroupingLoader:
    """Yields the batches of a loader for which :func:`can_group` holds.

    An inner ``DataLoader`` with the same settings runs the workers, and hands them tasks in place of single batches.
    """

    def __init__(self, loader: DataLoader) -> None:
        self._tasks = _Tasks(loader)
        shared = ("generator", "multiprocessing_context", "num_workers", "persistent_workers", "prefetch_factor")
        self.inner: DataLoader = DataLoader(
            _GroupMaker(loader),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,  # type: ignore[arg-type]
            worker_init_fn=partial(_prepare_worker, loader.worker_init_fn),
            **{name: getattr(loader, name) for name in shared},
        )

    def __iter__(self) -> "GroupedBatches":
        self._tasks.grouping = None
        return GroupedBatches(iter(self.inner), self._tasks, self.inner.num_workers, self.inner.prefetch_factor or 2)


class GroupedBatches:
    """The iterator of one pass over a :class:`GroupingLoader`, which yields the batches in their usual order.

    Until a loop calls :meth:`group`, each task is one batch.
    """

    def __init__(self, groups: Iterator[_Group], tasks: _Tasks, workers: int, prefetched: int) -> None:
        self._groups, self._tasks = groups, tasks
        self._ready: List[Deque[Any]] = [deque() for _ in range(workers)]  # each worker's batches that have arrived
        self._position = 0
        self._tasks_under_way = workers * (prefetched + 2)

    def group(self, grouping: Grouping) -> None:
        self._tasks.grouping = grouping

    def __iter__(self) -> "GroupedBatches":
        return self

    def __next__(self) -> Any:
        ready = self._ready[self._position % len(self._ready)]
        if not ready:
            self._unpack(next(self._groups), ready)
        self._position += 1
        batch = ready.popleft()
        if type(batch) is private.WorkerError:
            batch.reraise()
        return batch

    def _unpack(self, group: _Group, ready: Deque[Any]) -> None:
        """Appends the group's batches and then its error to ``ready``, and fits later tasks to the memory."""
        rows = [column.unbind() for column in group.columns]
        for batch in group.batches:  # `data` gives each tensor its own count of changes, as it would have had
            ready.append(_replace(batch, _Row, lambda place: rows[place.column][place.row].data) if rows else batch)
        if group.batches:
            size = sum(map(bytes_of, trees.tensors_of(ready[0])))
            self._tasks.most_per_task = _room() // max(1, size * self._tasks_under_way)
        if group.error is not None:
            ready.append(group.error)


def _room() -> int:
    """Returns how many bytes the batches under way may take. A container's shared memory may be as small as 64 MB."""
    has_limit = os.path.isdir(_SHARED_MEMORY)
    return min(_MOST_BYTES, shutil.disk_usage(_SHARED_MEMORY).total // 4) if has_limit else _MOST_BYTES

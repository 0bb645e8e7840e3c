"""Takes the batches of the user's own ``poptorch.DataLoader`` apart into their micro-batches.

That loader collates the samples of a whole device call at once. PopTorch then cuts each tensor along its first
dimension into equal parts, whatever the collator has made of the samples, and so do we. It has no rule for a short
batch or for a list of names: we cut those where the lengths show how, and refuse the rest.
"""

import math
from itertools import accumulate
from typing import Any, Dict, Iterator, List, NoReturn, Optional, Sequence, Set, Tuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ...utilities.data import sized_len
from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_warn
from ..base import trees
from ..base.options import Geometry

#: The keys that lead from a batch to one of its parts.
_Path = Tuple[Any, ...]


def _refuse(cause: str) -> NoReturn:
    raise MisconfigurationException(
        f"{cause} A plain torch `DataLoader` needs no cutting, since it collates each micro-batch on its own: pass one"
        " in place of the `poptorch.DataLoader`."
    )


def _describe(node: Any) -> str:
    if isinstance(node, (Tensor, np.ndarray)):
        kind = "A tensor" if isinstance(node, Tensor) else "An array"
        return f"{kind} of shape {tuple(node.shape)}"
    return f"A {type(node).__name__} of {len(node)} items"


def _copy(node: Any) -> Any:
    """Returns a copy of a tensor, since an asynchronous loader fills its memory again, and all else as it is."""
    return node.clone() if isinstance(node, Tensor) else node


class _Cutter:
    """Cuts the batches of one pass over a loader. The first full batch is the pattern that all others must follow."""

    def __init__(self, batch_size: int, full_samples: int, collates_by_default: bool) -> None:
        self._batch_size, self._full_samples = batch_size, full_samples
        self._collates_by_default = collates_by_default
        #: The rows that each part of a full batch has, or ``None`` for a list that goes whole to every micro-batch.
        self._full_rows: Dict[_Path, Optional[int]] = {}

    def cut(self, batch: Any, samples: int) -> List[Any]:
        """Returns the micro-batches of a batch that was collated from so many ``samples``."""
        if samples <= self._batch_size:
            return [trees.map_leaves(batch, _copy)]
        sizes = [min(self._batch_size, samples - start) for start in range(0, samples, self._batch_size)]
        lengths = {samples, *(len(tensor) for tensor in trees.tensors_of(batch) if tensor.dim())}
        return self._cut(batch, (), sizes, lengths)

    def first_rows(self, node: Any) -> int:
        """Returns the length of the first tensor in ``node``, or else of the first list, or else 0."""
        tensors = [tensor for tensor in trees.tensors_of(node) if tensor.dim()]
        if tensors:
            return len(tensors[0])
        if self._is_column(node):
            return len(node)
        _, children = trees.branches(node) or ((), [])
        return next(filter(None, map(self.first_rows, children)), 0)

    def _is_column(self, node: Any) -> bool:
        """Tells whether ``node`` is an array or a list that may have an item for each sample."""
        if isinstance(node, np.ndarray):
            return node.ndim > 0
        # The default collator puts the samples innermost.
        return trees.is_column(node) and not (self._collates_by_default and trees.branches(node[0]))

    def _cut(self, node: Any, path: _Path, sizes: List[int], lengths: Set[int]) -> List[Any]:
        """Returns the share of ``node`` for each micro-batch. ``sizes`` has their numbers of samples.

        A list is cut like a tensor if its length is one of ``lengths``.
        """
        if isinstance(node, Tensor):
            return self._cut_rows(node, path, sizes)
        if self._is_column(node):
            has_rows = self._full_rows[path] is not None if path in self._full_rows else len(node) in lengths
            if has_rows:
                return self._cut_rows(node, path, sizes)
            if isinstance(node, np.ndarray):
                _refuse(f"{_describe(node)} has a row neither for each sample nor for each row of a tensor beside it.")
            if sum(sizes) == self._full_samples:
                self._full_rows[path] = None
        keys, children = trees.branches(node) or ((), [])
        if not children:
            return [node] * len(sizes)
        if isinstance(node, (list, tuple)) and len(node) == sum(sizes) and not self._full_rows:
            self._check_holds_columns(node)
        names = keys if isinstance(keys, tuple) else range(len(children))
        columns = [self._cut(child, (*path, name), sizes, lengths) for name, child in zip(names, children)]
        return [trees.rebuild(node, keys, list(row)) for row in zip(*columns)]

    def _check_holds_columns(self, node: Sequence[Any]) -> None:
        """Refuses a list that has separate tensors for each sample, as a collator of images may make."""
        if any(tensor.shape[:1] != (len(node),) for tensor in trees.tensors_of(node)):
            _refuse(
                f"{_describe(node)} seems to hold tensors of its own for each sample, but PopTorch cuts every tensor"
                " along its first dimension. Stack them in the collator."
            )

    def _cut_rows(self, node: Any, path: _Path, sizes: List[int]) -> List[Any]:
        """Cuts a tensor, an array or a list along its first dimension, in proportion to ``sizes``."""
        total, full_total = sum(sizes), self._full_samples
        is_scalar = isinstance(node, Tensor) and not node.dim()
        rows = 0 if is_scalar else len(node)
        full_rows = self._full_rows.get(path)
        fits = not any(rows * size % total for size in sizes)
        if total < full_total and not (fits and (full_rows is None or rows * full_total == full_rows * total)):
            _refuse(
                f"{_describe(node)} cannot be cut into micro-batches of {sizes[0]} samples: its batch is a short one,"
                f" of {total} samples, and nothing tells which rows belong to which. `drop_last=True` leaves it out."
            )
        if is_scalar or not fits:
            _refuse(
                f"{_describe(node)} cannot be cut along its first dimension into {len(sizes)} micro-batches. The"
                " collator must give each of them the same number of rows."
            )
        if total == full_total:
            if full_rows not in (None, rows):
                _refuse(
                    f"{_describe(node)} cannot be cut into micro-batches: it had {full_rows} rows in an earlier batch"
                    " of as many samples, so equal parts may tear a sample apart. Pad it to one length in the collator."
                )
            self._full_rows[path] = rows
        ends = [rows * end // total for end in accumulate(sizes)]
        return [_copy(node[start:end]) for start, end in zip([0, *ends], ends)]


def _count_samples(loader: Any) -> Optional[int]:
    return sized_len(loader.dataset if isinstance(loader.dataset, IterableDataset) else loader.sampler)


def _count_parts(loader: Any) -> int:
    """Returns how many micro-batches a full batch of the loader holds.

    With ``batch_size=None`` PopTorch joins nothing, and the loader has no options.
    """
    return 1 if loader.combinedBatchSize is None else Geometry.of(loader.options).micro_batches


class MicroBatches:
    """A loader that yields the micro-batches of a ``poptorch.DataLoader``, one at a time.

    Any attribute that it lacks is read from that loader, its ``source``.
    """

    def __init__(self, loader: Any) -> None:
        self.source, self._parts = loader, _count_parts(loader)
        self.batch_size = loader.combinedBatchSize and loader.combinedBatchSize // self._parts

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "source"), name)

    def __len__(self) -> int:
        if_all_full = len(self.source) * self._parts
        samples = _count_samples(self.source)
        if not (self.batch_size and samples):
            return if_all_full
        return min(if_all_full, math.ceil(samples / self.batch_size))

    def __iter__(self) -> Iterator[Any]:
        source = self.source
        if self._parts == 1:
            yield from (trees.map_leaves(batch, _copy) for batch in source)
            return
        per_call = source.combinedBatchSize
        cutter = _Cutter(self.batch_size, per_call, source.collate_fn is default_collate)
        count = None if isinstance(source.dataset, IterableDataset) else sized_len(source.sampler)
        for index, batch in enumerate(source):
            if source.drop_last:
                samples = per_call
            elif count is not None:
                samples = min(per_call, count - index * per_call)
            else:
                samples = self._count_in_stream(cutter.first_rows(batch), is_first=index == 0)
            yield from cutter.cut(batch, samples)

    def _count_in_stream(self, rows: int, is_first: bool) -> int:
        """Returns the number of samples in a batch of a stream, or refuses if that cannot be told.

        Any batch of a stream may be short, so the number is known only if the batch has one row for each sample.
        """
        per_call = self.source.combinedBatchSize
        is_in_doubt = is_first and rows != per_call and self.source.collate_fn is not default_collate
        if is_in_doubt or not 0 < rows <= per_call:
            _refuse(
                f"A batch of {rows} rows cannot be cut into micro-batches: a full one has {per_call} samples, and its"
                " source has no length that tells whether it is short or its collator has changed the rows. With"
                " `drop_last=True` all batches are full."
            )
        return rows


def accept(loader: Any, prefix: str, training: bool, processes: int) -> Any:
    """Checks the user's ``poptorch.DataLoader``, and returns a loader of its micro-batches."""
    if loader.batch_size is None and loader.batch_sampler is not None:  # PopTorch would join its batches
        names = ("batch_sampler", "num_workers", "collate_fn", "worker_init_fn", "generator", "persistent_workers")
        return DataLoader(loader.dataset, **{name: getattr(loader, name) for name in names})
    per_call, length = loader.combinedBatchSize, sized_len(loader)
    own_processes = processes if per_call is None else loader.options.Distributed.numProcesses
    if own_processes != processes:
        raise MisconfigurationException(
            f"The {prefix} `poptorch.DataLoader` was made for {own_processes} processes, but there are {processes}."
            f" Build it from `trainer.strategy.{'training' if training else 'inference'}_opts` in a dataloader hook, or"
            " pass a plain torch `DataLoader`."
        )
    samples = _count_samples(loader) or 0
    if per_call and length is not None and length * per_call < samples and not (training and length):
        rank_zero_warn(
            f"The {prefix} `poptorch.DataLoader` drops the last {samples - length * per_call} of {samples} samples,"
            " since its `drop_last` is on by default. Pass `drop_last=False` to count them all."
        )
    # Without a length Lightning reads one batch ahead, and an asynchronous loader then overwrites the current one.
    return loader if _count_parts(loader) == 1 and length is not None else MicroBatches(loader)

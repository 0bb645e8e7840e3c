"""Loads the samples of a whole device call as one batch, where the loader collates in torch's default way."""

import gc
from functools import partial
from itertools import starmap
from typing import Any, Iterator, List, Optional, Tuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from . import batches
from .halving import stacked_in_half

_LARGEST_THRESHOLD = 2**31 - 1


def load(loader: DataLoader, batch_size: int, parts: int, in_half: bool) -> Iterator[Tuple[Any, List[int]]]:
    """Yields each batch with the sizes of its micro-batches. The loader's batch sampler joins ``parts`` of them."""
    # Persistent workers keep their function for later passes, which may need float32.
    loader.collate_fn = partial(_collate, batch_size, in_half and not loader.persistent_workers)
    loaded = iter(partial(_next_with_fewer_collections, iter(loader), parts), None)
    return starmap(lambda batch, samples: (batch, batches.sizes_of(samples, batch_size)), loaded)


def _next_with_fewer_collections(loaded: Iterator[Any], parts: int) -> Any:
    """So many live samples would pass for long-lived objects, and bring on full collections of 0.2 s each."""
    threshold = gc.get_threshold()[0]
    gc.set_threshold(min(threshold * parts, _LARGEST_THRESHOLD))
    try:
        return next(loaded, None)
    finally:
        gc.set_threshold(threshold)


def _collate(batch_size: int, in_half: bool, samples: List[Any]) -> Tuple[Any, int]:
    functions = dict(default_collate_fn_map)
    # A function that the user has registered with torch may compute with the values, or replace torch's own.
    if all(getattr(function, "__module__", "") == collate.__module__ for function in functions.values()):
        functions[Tensor] = partial(_collate_tensors, in_half)
    try:
        batch = collate(samples, collate_fn_map=functions)
    except RuntimeError:  # shapes may differ between micro-batches, as they may between batches on the CPU
        parts = [default_collate(samples[start : start + batch_size]) for start in range(0, len(samples), batch_size)]
        batch = batches.join(parts, batches.sizes_of(len(samples), batch_size))
    return batch, len(samples)


def _collate_tensors(in_half: bool, samples: List[Tensor], *, collate_fn_map: Any) -> Tensor:
    batch = _stacked_labels(samples)
    if batch is None and in_half:
        batch = stacked_in_half(samples)
    return default_collate_fn_map[Tensor](samples, collate_fn_map=collate_fn_map) if batch is None else batch


def _stacked_labels(samples: List[Tensor]) -> Optional[Tensor]:
    """``torch.stack`` would first make a view of each scalar."""
    first = samples[0]
    if first.dtype != torch.int64 or first.dim() or not first.is_cpu or set(map(type, samples)) != {Tensor}:
        return None
    values = list(map(Tensor.tolist, samples))
    return torch.from_numpy(np.array(values, dtype=np.int64)) if set(map(type, values)) == {int} else None

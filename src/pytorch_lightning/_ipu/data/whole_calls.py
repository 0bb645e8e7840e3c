"""Loads the samples of a whole device call as one batch, where the loader collates in torch's default way."""

import gc
from functools import partial
from itertools import starmap
from typing import Any, Iterator, List, Tuple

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
    try:
        # A function that the user has registered with torch may compute with the values.
        if in_half and all(getattr(f, "__module__", "") == collate.__module__ for f in default_collate_fn_map.values()):
            batch = collate(samples, collate_fn_map={**default_collate_fn_map, Tensor: _collate_tensors_in_half})
        else:
            batch = default_collate(samples)
    except RuntimeError:  # shapes may differ between micro-batches, as they may between batches on the CPU
        parts = [default_collate(samples[start : start + batch_size]) for start in range(0, len(samples), batch_size)]
        batch = batches.join(parts, batches.sizes_of(len(samples), batch_size))
    return batch, len(samples)


def _collate_tensors_in_half(samples: List[Tensor], *, collate_fn_map: Any) -> Tensor:
    half = stacked_in_half(samples)
    return default_collate_fn_map[Tensor](samples, collate_fn_map=collate_fn_map) if half is None else half

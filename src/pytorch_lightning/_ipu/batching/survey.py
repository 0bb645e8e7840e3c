"""Looks at a loader's first batches, and leaves their order and all random state as they were."""

import copy
import random
from contextlib import contextmanager
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, Dict, Generator, Iterator, List, Optional, Tuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from ..base import trees
from .randomness import global_generators_kept

Shapes = Dict[str, Tuple[int, ...]]
_WITH_STATE: Any = (torch.Generator, np.random.RandomState)
_DEPTH, _LONGEST_LIST = 5, 64


def shapes_ahead(loader: Any, count: int) -> Generator[Shapes, None, None]:
    """Nothing if all batches are alike by construction, or if looking would use them up."""
    if isinstance(loader, (list, tuple)):
        yield from map(trees.shapes_of, loader[:count])
    elif isinstance(loader, DataLoader) and _may_be_surveyed(loader):
        is_batched = loader.batch_sampler is not None
        with _random_state_kept(loader):
            order: Any = copy.deepcopy(
                loader.batch_sampler if is_batched else loader.sampler, {id(loader.dataset): loader.dataset}
            )
            for index in islice(order, count):
                items = [loader.dataset[each] for each in index] if is_batched else loader.dataset[index]
                yield trees.shapes_of(loader.collate_fn(items))


def _may_be_surveyed(loader: DataLoader) -> bool:
    """A data set that is meant for workers may open files on first use, which they must not inherit."""
    is_plain = type(loader.batch_sampler) is BatchSampler and loader.collate_fn is default_collate
    if isinstance(loader.dataset, IterableDataset) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    return not (is_plain and (loader.batch_size or 0) > 1) and loader.worker_init_fn is None


@contextmanager
def _random_state_kept(loader: DataLoader) -> Iterator[None]:
    with global_generators_kept() as stack:
        holder: Any
        for holder in _objects_in([loader.dataset, loader.collate_fn], _DEPTH, {}):
            if isinstance(holder, _WITH_STATE):
                stack.callback(holder.set_state, holder.get_state())
            elif isinstance(holder, np.random.Generator):
                stack.callback(setattr, holder.bit_generator, "state", holder.bit_generator.state)
            elif isinstance(holder, random.Random):
                stack.callback(holder.setstate, holder.getstate())
            elif _attributes(holder) is not None:  # counters, and what it opens or creates on first use
                stack.callback(_reset, vars(holder), dict(vars(holder)))
        yield


def _reset(attributes: Dict[str, Any], before: Dict[str, Any]) -> None:
    for name in attributes.keys() - before.keys():
        del attributes[name]
    attributes.update(before)


def _attributes(item: Any) -> Optional[Dict[str, Any]]:
    is_object = not isinstance(item, (type, ModuleType, FunctionType, MethodType, torch.Tensor))
    return getattr(item, "__dict__", None) if is_object else None


def _objects_in(items: List[Any], depth: int, found: Dict[int, Any]) -> List[Any]:
    for item in items:
        if id(item) in found or isinstance(item, trees.PRIMITIVES):
            continue
        found[id(item)] = item
        inner = list((_attributes(item) or {}).values())
        if isinstance(item, (list, tuple, dict)) and len(item) <= _LONGEST_LIST:
            inner += item.values() if isinstance(item, dict) else item
        elif isinstance(item, MethodType):
            inner.append(item.__self__)
        elif isinstance(item, FunctionType):
            inner += [cell.cell_contents for cell in item.__closure__ or ()]
            inner += [item.__globals__.get(name) for name in item.__code__.co_names]
        if depth:
            _objects_in(inner, depth - 1, found)
    return list(found.values())

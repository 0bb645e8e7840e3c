"""Makes ``LightningModule.all_gather`` take lists of different lengths, as processes with uneven shares collect."""

from contextlib import nullcontext
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, ContextManager, List, Mapping

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from ...utilities.model_helpers import is_overridden
from ..base import trees
from ..base.patching import shadowed
from ..base.processes import Processes, in_one_row
from ..tape import recorder

if TYPE_CHECKING:
    from ... import LightningModule


def accepting_uneven_lists(module: "LightningModule", processes: Processes) -> ContextManager:
    """Returns a context in which the module's ``all_gather`` takes data whose structure differs by process.

    Lightning makes one collective for each item, so the process with the longest list would wait for ever.
    """
    if processes.count == 1 or is_overridden("all_gather", module):
        return nullcontext()
    return shadowed(module, all_gather=partial(_all_gather, module, processes))


def _all_gather(module: Any, processes: Processes, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
    if recorder.active() is not None:  # the strategy refuses it
        return type(module).all_gather(module, data, group, sync_grads)
    shapes = [getattr(leaf, "shape", None) for leaf in trees.leaves_of(data)]
    if all(each == shapes for each in processes.gather_objects(shapes, group)):
        return type(module).all_gather(module, data, group, sync_grads)
    own = apply_to_collection(data, Tensor, lambda tensor: tensor.detach().clone())
    return _merged(processes.gather_objects(own, group))


def _merged(parts: List[Any]) -> Any:
    """Merges the data of all processes. Each item of the result holds that item of each process that has one."""
    first = parts[0]
    if isinstance(first, Mapping):
        keys = dict.fromkeys(key for part in parts for key in part)
        return {key: _merged([part[key] for part in parts if key in part]) for key in keys}
    if isinstance(first, (list, tuple)):
        absent = object()
        items = []
        for column in zip_longest(*parts, fillvalue=absent):
            items.append(_merged([each for each in column if each is not absent]))
        return trees.rebuild(first, None, items)
    if isinstance(first, (int, float)) or hasattr(first, "__array__"):
        return in_one_row([torch.as_tensor(part) for part in parts])
    return first

"""Where the elements of a tensor lie in its memory."""

from itertools import combinations
from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from ..base.storages import phantom_array
from .graph import TensorMetadata


def any_overlap(forms: Sequence[TensorMetadata]) -> bool:
    """Tells whether two of these views of one memory have an element in common."""
    arrays = [phantom_array(1 + form.offset, form.shape, form.stride, 1) for form in forms]
    return any(np.shares_memory(first, second) for first, second in combinations(arrays, 2))


def zeros_of(form: TensorMetadata) -> Tensor:
    """Returns zeros with the shape, the type, the strides and the offset of ``form``."""
    memory = torch.zeros(form.offset + form.span, dtype=form.dtype, device="cpu")
    return memory.as_strided(form.shape, form.stride, form.offset)


def laid_out(values: Tensor, form: TensorMetadata) -> Tensor:
    """Returns a copy of the values with the strides and the offset of ``form``."""
    tensor = zeros_of(form)
    distinct = tuple(slice(None) if stride else slice(1) for stride in form.stride)
    tensor[distinct] = values[distinct]
    return tensor

"""PopTorch's helper for tests."""

from typing import Any

import torch


def allclose(ref: Any, other: Any) -> bool:
    """Whether two tensors, or two equally nested tuples and lists of them, are close within torch's tolerances."""
    if isinstance(ref, torch.Tensor):
        return torch.allclose(other, ref)
    for sequence in (tuple, list):
        if isinstance(ref, sequence):
            return isinstance(other, sequence) and len(ref) == len(other) and all(map(allclose, ref, other))
    raise TypeError(f"allclose compares tensors, tuples and lists, not {type(ref).__name__}. Compare it yourself.")

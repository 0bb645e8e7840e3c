"""Keeps reading a loader out of turn from moving the generators that its samples and its order come from."""

import random
from contextlib import ExitStack

import numpy as np
import torch


def global_generators_kept() -> ExitStack:
    """Returns a context that at its end resets the generators of Python, NumPy and torch to their state of now.

    Lightning's ``isolate_rng`` restores nothing after an exception, which includes closing a generator.
    """
    stack = ExitStack()
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    return stack

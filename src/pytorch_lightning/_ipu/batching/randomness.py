"""Reading a loader out of turn must not move the generators that its samples and its order come from."""

import random
from contextlib import ExitStack

import numpy as np
import torch


def global_generators_kept() -> ExitStack:
    """Lightning's ``isolate_rng`` restores nothing after an exception, which includes closing a generator."""
    stack = ExitStack()
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    return stack

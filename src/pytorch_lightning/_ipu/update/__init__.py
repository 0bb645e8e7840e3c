"""Gets from a loss to new weights, in one of two ways.

In a *native* update PopART derives the gradients and runs its own optimizer: see ``native.py``, ``kinds.py``,
``twin.py``, ``state.py`` and ``watch.py``. In a *whole step* the backward pass and the user's optimizer go onto the
tape: see ``gradients.py``, ``unscaling.py``, ``optimizers.py``, ``followers.py`` and ``host_state.py``. Both use
``attribute.py`` and ``loss_scale.py``.
"""

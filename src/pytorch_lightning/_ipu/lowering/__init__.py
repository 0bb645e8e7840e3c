"""Lowers a step's graph to the few operators that PopTorch gets right.

``lower.py`` runs each call of the graph under a ``Builder``. The builder hands every ATen operator to a *rewrite*,
which expresses it in simpler torch calls or emits an operator of ``core.py``. The result is a graph of ``Term``
objects. ``stages.py`` orders the terms, and ``interpreter.py`` runs them while PopTorch traces.
"""

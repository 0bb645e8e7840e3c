"""Imports the families of rewrites, each of which adds its functions to ``builder.REWRITES``."""

from . import activations, indexing, layers, losses, matrices, pointwise, reductions, resampling, special  # noqa: F401

"""Each family registers its rewrites when it is imported."""

from . import activations, indexing, layers, losses, matrices, pointwise, reductions, resampling, special  # noqa: F401

"""Layers, a loss and placement for models that outgrow one IPU. Outside a PopTorch executor they are plain torch."""

from .cross_entropy import serialized_cross_entropy
from .linear import SerializedLinear
from .placement import pipeline

__all__ = ["SerializedLinear", "pipeline", "serialized_cross_entropy"]

"""The parts of :class:`~pytorch_lightning.strategies.ipu.IPUStrategy`. Nothing here is public."""

"""The parts beneath ``poptorch.DataLoader``."""

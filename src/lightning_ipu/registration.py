"""Does at import time what edits to Lightning's ``__init__`` files do upstream."""

from importlib import import_module


def register(root: str) -> None:
    """Adds our classes to the Lightning package named ``root``."""
    import_module(f"{root}.strategies")

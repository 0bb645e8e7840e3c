"""Graphcore IPU support for PyTorch Lightning. Importing this package starts the import hook.

Every interpreter of the environment imports it at start-up, so nothing heavy may be imported here.
"""

from . import hook

hook.install()

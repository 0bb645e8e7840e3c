"""Turns whatever keeps our modules from working with a release of Lightning into one clear error."""

import inspect
import sys
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

#: The arguments of the accelerator connector that the IPU has a say in.
CHOICES = ("accelerator", "strategy", "devices", "precision", "plugins")


class UnsupportedLightningError(ImportError):
    """An ``ImportError``, so that a library which only probes for our classes carries on without them."""


class ExplainingLoader(SourceFileLoader):
    """Loads one of our modules into the Lightning package named ``root``."""

    def __init__(self, root: str, name: str, path: str) -> None:
        super().__init__(name, path)
        self._root = root

    def exec_module(self, module: ModuleType) -> None:
        try:
            super().exec_module(module)
        except UnsupportedLightningError:
            raise
        except (ImportError, AttributeError) as error:
            raise UnsupportedLightningError(_explain(self._root, error)) from error


def _explain(root: str, error: BaseException) -> str:
    return (
        f"IPU support does not work with {root} {sys.modules[root].__version__}: {type(error).__name__}: {error}."
        " Install a Lightning from 2.3 to 2.6, or a newer pytorch-lightning-ipu."
    )


def connector_class(root: str) -> Any:
    connector = import_module(f"{root}.trainer.connectors.accelerator_connector")._AcceleratorConnector
    missing = [name for name in CHOICES if name not in inspect.signature(connector.__init__).parameters]
    if missing:
        raise AttributeError(f"`_AcceleratorConnector` lacks the arguments {missing}")
    return connector


def require_support(root: str) -> None:
    """Loads the IPU support, and raises Lightning's ``MisconfigurationException`` if it cannot work."""
    try:
        connector_class(root)
        import_module(f"{root}._ipu.trainer.connector")
    except Exception as error:
        cause = error.__cause__ if isinstance(error, UnsupportedLightningError) else None
        misconfiguration = import_module(f"{root}.utilities.exceptions").MisconfigurationException
        raise misconfiguration(_explain(root, cause or error)) from cause or error
    import_module(f"{root}._ipu.trainer.internals").require_names()

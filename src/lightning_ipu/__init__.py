"""The import hook: serves our modules inside Lightning's packages, and the emulator when it is switched on.

Every interpreter of the environment imports this at start-up. So it is one file, and imports nothing heavy.
"""

import os
import sys

# Importing `typing` would cost every interpreter more than the whole hook does.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Optional

ROOTS = ("pytorch_lightning", "lightning.pytorch")
OLDEST_LIGHTNING = (2, 3)
_OVERLAY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "pytorch_lightning")
_FILES = {
    "accelerators.ipu": "accelerators/ipu.py",
    "plugins.precision.ipu": "plugins/precision/ipu.py",
    "strategies.ipu": "strategies/ipu.py",
    "strategies.ddp_step_sync": "strategies/ddp_step_sync.py",
    "strategies._step_sync": "strategies/_step_sync/__init__.py",
    "_ipu": "_ipu/__init__.py",
}
_WATCHED = {*ROOTS, *(f"{root}.cli" for root in ROOTS)}
_SERVED = {f"{root}.{module}": (root, file) for root in ROOTS for module, file in _FILES.items()}


def is_supported(lightning: "Optional[ModuleType]") -> bool:
    """Older releases have modules of their own under our names."""
    release = str(getattr(lightning, "__version__", "")).split(".")[:2]
    return all(part.isdigit() for part in release) and tuple(map(int, release)) >= OLDEST_LIGHTNING


def _register(name: str) -> None:
    root = name if name in ROOTS else name.rpartition(".")[0]
    if not is_supported(sys.modules.get(root)):
        return
    try:
        from .registration import load_everything, register

        (register if name == root else load_everything)(root)
    except Exception as error:  # Lightning must stay usable for everyone who does not need us
        import warnings

        warnings.warn(
            f"pytorch-lightning-ipu could not add IPU support to {root}: {error!r}."
            " Run `python -m lightning_ipu doctor`, or set LIGHTNING_IPU_DISABLE=1.",
            stacklevel=2,
        )


class _RegisteringLoader:
    """Stands in for the loader of one of Lightning's modules until that module has run."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module.__name__)


class _Finder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Optional[ModuleSpec]":
        if name in _SERVED:
            return self._find_ours(name)
        if name in _WATCHED:
            return self._find_lightning(name, path)
        if name == "poptorch" and os.environ.get("POPTORCH_EMULATOR") == "1":
            from poptorch_emulator.switch import FINDER

            return FINDER.find_spec(name)
        return None

    def _find_ours(self, name: str) -> "Optional[ModuleSpec]":
        from importlib.util import spec_from_file_location

        from .compatibility import ExplainingLoader

        root, file = _SERVED[name]
        if not is_supported(sys.modules.get(root)):
            return None
        path = os.path.join(_OVERLAY, *file.split("/"))
        return spec_from_file_location(name, path, loader=ExplainingLoader(root, name, path))

    def _find_lightning(self, name: str, path: "Any") -> "Optional[ModuleSpec]":
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _RegisteringLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def __getattr__(name: str) -> "Any":
    if name == "generate":
        from .generation import generate

        return generate
    if name != "PaddedLoader":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .padding import PaddedLoader

    return PaddedLoader


def is_disabled() -> bool:
    return os.environ.get("LIGHTNING_IPU_DISABLE") == "1"


def is_active() -> bool:
    return any(isinstance(finder, _Finder) for finder in sys.meta_path)


def install() -> None:
    """Starts the hook, before or after Lightning has been imported."""
    if is_disabled() or is_active():
        return
    sys.meta_path.insert(0, _Finder())
    for name in sorted(_WATCHED.intersection(sys.modules)):
        _register(name)


install()

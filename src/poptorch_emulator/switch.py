"""The one place where ``import poptorch`` is pointed at the emulator."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Optional

_API = f"{__package__}.api"
_SUBMODULES = ("enums", "ops", "optim", "options", "profiling", "testing")


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Optional[ModuleSpec]:
        if name not in ("popdist", "poptorch"):
            return None
        return ModuleSpec(name, self, origin=__file__, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # Aliases, not second copies: classes keep one identity, and their pickles open without the switch.
        if module.__name__ == "popdist":
            sys.modules["popdist"] = import_module(f"{__package__}.popdist")
            return
        sys.modules["poptorch"] = import_module(_API)
        for name in _SUBMODULES:
            sys.modules[f"poptorch.{name}"] = import_module(f"{__package__}.{name}")


FINDER = _Finder()


def install() -> None:
    """Makes ``import poptorch`` give the emulator, in this process and in those that it starts."""
    imported = sys.modules.get("poptorch")
    if imported is not None and imported is not sys.modules.get(_API):
        raise RuntimeError(
            f"{imported!r} is already imported, so the emulator cannot take its place. Call"
            " `poptorch_emulator.install()` before `import poptorch`, or start Python with POPTORCH_EMULATOR=1."
        )
    os.environ["POPTORCH_EMULATOR"] = "1"
    if FINDER not in sys.meta_path:
        sys.meta_path.insert(0, FINDER)

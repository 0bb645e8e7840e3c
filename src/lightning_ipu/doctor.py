"""Says what is installed, what is active and what is wrong. Any of the things that it looks at may be broken."""

import platform
import subprocess
import sys
from importlib import import_module, metadata
from typing import Any, Iterator, NamedTuple, Optional

from . import is_active, is_disabled, is_supported
from .compatibility import require_support

_REINSTALL = "Run `pip install --force-reinstall --no-deps` with this project's URL or folder."
_EMULATOR = "To rehearse on the CPU, set POPTORCH_EMULATOR=1."
_ASK_FRESH_INTERPRETER = "import sys; sys.exit(not sys.modules['lightning_ipu'].is_active())"


class Finding(NamedTuple):
    subject: str
    state: str
    #: Only a problem has one.
    remedy: Optional[str] = None


def report() -> int:
    """Prints the findings, and returns the number of problems."""
    problems = 0
    for subject, state, remedy in _findings():
        # Each line at once: importing an SDK that does not match torch can end the process.
        print(f"{'PROBLEM' if remedy else 'ok':<8}{subject:<23}{state}", flush=True)
        if remedy:
            problems += 1
            print(f"{'':<8}{'Remedy':<23}{remedy}", flush=True)
    print(f"\nProblems found: {problems}")
    return problems


def _findings() -> Iterator[Finding]:
    yield Finding("Python", f"{platform.python_version()} on {platform.platform()}, at {sys.executable}")
    yield Finding("pytorch-lightning-ipu", _version("pytorch-lightning-ipu") or "not installed, but on the path")
    yield _hook()
    yield _torch()
    yield _lightning("pytorch-lightning", "pytorch_lightning")
    if _version("lightning"):
        yield _lightning("lightning", "lightning.pytorch")
    yield from _poptorch()


def _version(distribution: str) -> Optional[str]:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _failure(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _hook() -> Finding:
    if is_disabled():
        return Finding("Import hook", "turned off by LIGHTNING_IPU_DISABLE=1", "Unset LIGHTNING_IPU_DISABLE.")
    # Importing this package has started the hook here, so only another interpreter can tell.
    if subprocess.run([sys.executable, "-c", _ASK_FRESH_INTERPRETER], capture_output=True).returncode == 0:
        return Finding("Import hook", "active at start-up")
    return Finding(
        "Import hook",
        "not active at start-up: this Python does not read lightning_ipu.pth",
        f"{_REINSTALL} Under `--target` or PYTHONPATH, begin each script with `import lightning_ipu`.",
    )


def _torch() -> Finding:
    try:
        return Finding("torch", import_module("torch").__version__)
    except Exception as error:
        return Finding(
            "torch",
            f"cannot be imported ({_failure(error)})",
            "Install torch: 2.0.1 for the Poplar SDK's PopTorch, or any later one for the emulator.",
        )


def _lightning(distribution: str, root: str) -> Finding:
    install = f"Run `pip install '{distribution}>=2.3,<2.7'`."
    try:
        lightning = import_module(root)
    except Exception as error:
        state = f"{_version(distribution) or 'it'} cannot be imported ({_failure(error)})"
        if getattr(error, "name", None) == "pkg_resources":
            return Finding(distribution, state, "Lightning 2.3 needs it: run `pip install 'setuptools<81'`.")
        return Finding(distribution, state, f"Mend what the error names, or reinstall {distribution}.")
    version = getattr(lightning, "__version__", None)
    if version is None:  # our files alone make a namespace package
        return Finding(distribution, "not installed", install)
    if not is_supported(lightning):
        return Finding(distribution, f"{version} is too old, so the hook stands aside", f"{install} {_REINSTALL}")
    if not is_active():
        return Finding(distribution, f"{version}, without IPU support while the hook is off")
    try:
        require_support(root)
    except Exception as error:
        return Finding(distribution, str(error), install)
    return Finding(distribution, f"{version}, with every private name that IPU support needs")


def _poptorch() -> Iterator[Finding]:
    try:
        poptorch = import_module("poptorch")
    except Exception as error:
        yield Finding(
            "poptorch",
            f"cannot be imported ({_failure(error)})",
            "To use IPUs, enable the Poplar SDK (`source /path/to/poplar-sdk/enable`) and install its PopTorch wheel,"
            f" with the torch that the wheel asks for. {_EMULATOR}",
        )
        return
    is_emulated = poptorch.__name__.startswith("poptorch_emulator.")
    origin = "the emulator, on the CPU" if is_emulated else f"from {getattr(poptorch, '__file__', None)}"
    yield Finding("poptorch", f"{getattr(poptorch, '__version__', 'no version')}, {origin}")
    yield _ipus(poptorch, is_emulated)


def _ipus(poptorch: Any, is_emulated: bool) -> Finding:
    if is_emulated:
        remedy = "Set POPTORCH_EMULATOR_IPUS to a positive number, or unset it."
    else:
        remedy = f"See with `gc-monitor` whether the IPUs are attached and free. {_EMULATOR}"
    try:
        # The accelerator has such a search too, but it needs a Lightning that imports.
        count = next(filter(poptorch.ipuHardwareIsAvailable, (256, 128, 64, 32, 16, 8, 4, 2, 1)), 0)
    except Exception as error:
        return Finding("IPUs", f"the search failed ({_failure(error)})", remedy)
    if not count:
        return Finding("IPUs", "none found", remedy)
    return Finding("IPUs", f"{count} {'emulated' if is_emulated else 'real'}, in the largest group")

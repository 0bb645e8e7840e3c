"""Earlier releases of Lightning, unmodified, each in a folder of its own that borrows this environment's torch."""

import hashlib
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Dict, NamedTuple, Optional, Sequence, Tuple


class PeerUnavailable(Exception):
    """A peer could not be installed, or does not run on this stack."""


class Peer(NamedTuple):
    version: str
    needs: Tuple[str, ...]

    def environment(self) -> Dict[str, str]:
        """Installs the peer if need be, and gives the variables that put it in place of our Lightning."""
        requirements = [f"pytorch-lightning=={self.version}", *self.needs]
        if not version("numpy").startswith("1."):
            requirements.append("numpy==1.26.4")  # both use `np.Inf`
        # Later releases of pip refuse the metadata of 1.6.1.
        pip = _install("pip", ["pip==24.0"])
        folder = _install(f"lightning-{self.version}", requirements, pip)
        return {**_first_on_path(folder), "LIGHTNING_IPU_DISABLE": "1"}


_PKG_RESOURCES = "setuptools==69.5.1"
LIGHTNING_2_0 = Peer("2.0.6", (_PKG_RESOURCES,))
LIGHTNING_1_6 = Peer(
    "1.6.1",
    (
        _PKG_RESOURCES,
        "torchmetrics==0.9.3",
        "pyDeprecate==0.3.2",
        "tensorboard==2.11.2",
        "protobuf==3.20.3",
        "absl-py==1.4.0",
        "six==1.16.0",
    ),
)


def _first_on_path(folder: Path) -> Dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def _install(name: str, requirements: Sequence[str], pip: Optional[Path] = None) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pytorch-lightning-ipu"
    digest = hashlib.sha256(" ".join(requirements).encode()).hexdigest()[:8]
    folder = cache / f"{name}-{sys.implementation.cache_tag}-{digest}"
    if folder.is_dir():
        return folder
    print(f"  installing {requirements[0]} into {folder}", flush=True)
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:  # an interrupted install must not look complete
        target = Path(scratch, name)
        finished = subprocess.run(
            [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(target), *requirements],
            env={**os.environ, **(_first_on_path(pip) if pip else {}), "PIP_DISABLE_PIP_VERSION_CHECK": "1"},
            capture_output=True,
            text=True,
        )
        if finished.returncode:
            raise PeerUnavailable(f"pip could not install {requirements[0]}: {last_line(finished.stderr)}")
        target.rename(folder)
    return folder


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]

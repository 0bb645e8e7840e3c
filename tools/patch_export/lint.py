"""Brings new files into upstream's style, with upstream's own ruff settings."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import List, Optional


def find_ruff() -> Optional[List[str]]:
    if find_spec("ruff") is not None:
        return [sys.executable, "-m", "ruff"]
    program = shutil.which("ruff")
    return None if program is None else [program]


def polish(ruff: List[str], folder: Path, paths: List[str]) -> str:
    """Fixes and formats the files, and returns the complaints that remain."""

    def run(*arguments: str) -> str:
        done = subprocess.run([*ruff, *arguments, "--no-cache", *paths], cwd=folder, capture_output=True, text=True)
        return done.stdout + done.stderr if done.returncode else ""

    run("check", "--fix-only")
    # Ruff calls this rewrite of `typing.List` and the like unsafe, for libraries that read annotations at run time.
    run("check", "--fix-only", "--unsafe-fixes", "--select", "UP006")
    run("check", "--fix-only")
    return run("format") + run("check", "--output-format", "concise")

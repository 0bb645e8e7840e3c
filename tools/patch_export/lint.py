"""Brings new files into upstream's style, with upstream's own ruff settings."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import List, Optional

from . import TESTS


def find_ruff() -> Optional[List[str]]:
    if find_spec("ruff") is not None:
        return [sys.executable, "-m", "ruff"]
    program = shutil.which("ruff")
    return None if program is None else [program]


def polish(ruff: List[str], folder: Path, paths: List[str]) -> str:
    """Fixes and formats the files, and returns the complaints that remain."""

    def run(*arguments: str, files: List[str] = paths) -> str:
        done = subprocess.run([*ruff, *arguments, "--no-cache", *files], cwd=folder, capture_output=True, text=True)
        return done.stdout + done.stderr if done.returncode else ""

    run("check", "--fix-only")
    # Ruff calls two rewrites unsafe that are safe here: `typing.List` to `list`, and `if` blocks to expressions.
    run("check", "--fix-only", "--unsafe-fixes", "--select", "UP006,SIM108")
    run("check", "--fix-only")
    complaints = run("format")
    tests = [path for path in paths if path.startswith(TESTS)]
    if tests:  # some call `exec` and `eval` on purpose, as a user's step might
        run("check", "--add-noqa", "--select", "S102,S307", files=tests)
    return complaints + run("check", "--output-format", "concise")

"""A scratch repository that starts as a copy of the part of Lightning's clone that the series touches."""

import io
import os
import subprocess
import tarfile
from pathlib import Path
from typing import Iterable, List, Optional

from . import PACKAGE, TESTS, ExportError

# Ruff needs the whole package to sort imports.
_COPIED = ("src/lightning", TESTS, "pyproject.toml", ".gitignore")


def git(folder: Path, *arguments: str, check: bool = True, **variables: str) -> bytes:
    # A git hook or alias may have exported GIT_DIR, which would win over `-C`.
    located_by = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    environment = {name: value for name, value in os.environ.items() if name not in located_by}
    command = ["git", "-C", str(folder), "-c", "core.autocrlf=false", *arguments]
    done = subprocess.run(command, capture_output=True, env={**environment, **variables})
    if check and done.returncode:
        raise ExportError(f"`git {arguments[0]}` failed in {folder}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


class Workspace:
    def __init__(self, folder: Path, upstream: Path) -> None:
        self.folder = folder
        if not git(upstream, "ls-tree", "--name-only", "HEAD", PACKAGE, check=False):
            raise ExportError(
                f"{upstream} is not the root of a git clone whose HEAD holds {PACKAGE}. Pass a clone of"
                " https://github.com/Lightning-AI/pytorch-lightning, on master."
            )
        self._author = {
            f"GIT_{role}_{key.upper()}": _setting(upstream, key)
            for role in ("AUTHOR", "COMMITTER")
            for key in ("name", "email")
        }
        with tarfile.open(fileobj=io.BytesIO(git(upstream, "archive", "HEAD", *_COPIED))) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                self._write(member.name, archive.extractfile(member).read())  # type: ignore[union-attr]
        self._git("init", "--quiet", "--template=")
        self.commit("Upstream")

    def _git(self, *arguments: str, check: bool = True) -> str:
        # The user's settings could sign the commits, run hooks or change the format of the patches.
        plain = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        return git(self.folder, *arguments, check=check, **plain, **self._author).decode()

    def _write(self, path: str, content: bytes) -> None:
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_bytes(content)

    def read(self, path: str) -> Optional[str]:
        file = self.folder / path
        return file.read_bytes().decode() if file.is_file() else None

    def write(self, path: str, text: str) -> None:
        self._write(path, text.encode())

    def unignore(self, paths: Iterable[str]) -> None:
        """Upstream ignores folders by their name, such as ``data``, and git and ruff would overlook ours."""
        for folder in sorted({path.rpartition("/")[0] for path in paths}):
            if self._git("check-ignore", folder, check=False):
                self.write(".gitignore", f"{(self.read('.gitignore') or '').rstrip()}\n!{folder}/\n")

    def commit(self, message: str) -> None:
        self._git("add", "--all", "--force")
        self._git("commit", "--quiet", "--message", message)

    def write_patches(self, count: int, out: Path) -> List[Path]:
        names = self._git("format-patch", f"-{count}", "--no-signature", "--output-directory", str(out))
        return [Path(name) for name in names.splitlines()]


def _setting(upstream: Path, key: str) -> str:
    value = git(upstream, "config", f"user.{key}", check=False).decode().strip()
    if not value:
        raise ExportError(f"The patches need an author, but `user.{key}` is not set. Set it with `git config`.")
    return value

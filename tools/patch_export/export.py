"""Builds the series as commits in a scratch repository, and has git write them out."""

import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Dict, List, Optional

from . import ExportError, lint, sources
from .edits import add_to_changelog
from .series import SERIES, share_out
from .workspace import Workspace


def export(upstream: Path, out: Path, pull_request: Optional[int]) -> List[Path]:
    if out == upstream or upstream in out.parents:
        raise ExportError(f"--out {out} is inside the clone, which must stay as it is. Name a folder outside it.")
    if out.is_file() or any(out.glob("*.patch")):
        raise ExportError(f"--out {out} is a file or already holds patches. Delete those, or name another folder.")
    ruff = lint.find_ruff()
    if ruff is None:
        _warn("ruff was not found, so the new files are not in upstream's style. Run `pip install ruff`.")
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(Path(folder), upstream)
        files = _new_files(workspace)
        for patch, paths in share_out(files):
            for path in paths:
                workspace.write(path, files[path])
            workspace.unignore(paths)
            notes = [] if patch.changelog is None else [add_to_changelog(patch.changelog, pull_request)]
            for edit in (*patch.edits, *notes):
                workspace.write(edit.path, edit.apply(workspace.read(edit.path)))
            complaints = ruff and lint.polish(ruff, workspace.folder, sorted(paths))
            if complaints:
                _warn(f"upstream's ruff settings object to {patch.subject!r}:\n{complaints}")
            workspace.commit(f"{patch.subject}\n\n{textwrap.fill(patch.body, 72)}")
        return workspace.write_patches(len(SERIES), out)


def _new_files(workspace: Workspace) -> Dict[str, str]:
    files = {}
    for path, text in sources.collect().items():
        if workspace.read(path) is None:
            files[path] = text
        elif text:  # an empty file only marks a package
            raise ExportError(
                f"Upstream has moved. It has a file of its own at {path}, which ours would overwrite. Check out a"
                " commit without this series, or rename our file."
            )
    return files


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)

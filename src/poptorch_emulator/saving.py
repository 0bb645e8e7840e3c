"""The file that ``save`` and ``compileAndExport`` write: a header line, then a pickle. Loading traces again."""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Dict, List, Optional

from .arguments import Call
from .enums import ConnectionType
from .errors import createPoptorchError
from .options import Options

_HEADER = b"PopTorch emulator executable, format 1\n"


@dataclass
class SavedExecutable:
    version: str
    call: Call
    options: Options
    model: Any = None
    training: bool = False
    optimizer: Any = None
    optimizer_state: Optional[Dict[str, Any]] = None
    rng_state: Optional[List[int]] = None


def write(saved: SavedExecutable, filename: str) -> None:
    path = Path(filename, "model.poptorch") if os.path.isdir(filename) else Path(filename)
    content = _HEADER + pickle.dumps({**vars(saved), "call": tuple(saved.call)}, protocol=4)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def read(filename: str, version: str) -> SavedExecutable:
    try:
        with open(filename, "rb") as file:
            if file.read(len(_HEADER)) != _HEADER:
                raise createPoptorchError(
                    f"Invalid file {filename}: the emulator did not save it, and cannot run a Poplar executable."
                )
            fields = pickle.load(file)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise createPoptorchError(f"Failed to open {filename}: {error}. Is it complete?") from error
    saved = SavedExecutable(**{**fields, "call": Call(*fields["call"])})
    assert saved.version == version, (
        f"Invalid file {filename}: PopTorch version mismatch, {saved.version} and {version}"
    )
    # An executable compiled offline is loaded in order to run it.
    saved.options._unfreeze()
    saved.options.deleteIfExists("ipu_version")
    if saved.options.connection_type == ConnectionType.Never:
        saved.options.connectionType(ConnectionType.Always)
    return saved

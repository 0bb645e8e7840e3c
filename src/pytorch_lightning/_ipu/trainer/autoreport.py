"""Asks Poplar for the reports that PopVision reads."""

import json
import os
from contextlib import contextmanager
from typing import Iterator, Optional

from ...utilities.exceptions import MisconfigurationException

_VARIABLE = "POPLAR_ENGINE_OPTIONS"


@contextmanager
def reporting(directory: Optional[str]) -> Iterator[None]:
    """Adds Poplar's report options to its environment variable for the length of the block.

    The reports go to ``directory``, or to Poplar's default place if that is ``None``.
    """
    before = os.environ.get(_VARIABLE)
    try:
        options = {**json.loads(before or "{}"), "autoReport.all": "true"}
    except (ValueError, TypeError) as error:
        raise MisconfigurationException(
            f"`autoreport=True` adds to {_VARIABLE}, but {before!r} is no JSON object. Correct it, or unset it."
        ) from error
    if directory is not None:
        os.makedirs(directory, exist_ok=True)
        options["autoReport.directory"] = str(directory)
    os.environ[_VARIABLE] = json.dumps(options)
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_VARIABLE, None)
        else:
            os.environ[_VARIABLE] = before

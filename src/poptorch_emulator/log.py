"""PopTorch's Python logger."""

import logging
import os
import sys
from typing import Union

_LEVELS = {
    "TRACE_ALL": 1,
    "TRACE": 5,
    "DEBUG": logging.DEBUG,
    "DEBUG_IR": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "OFF": logging.CRITICAL,
}
_NUMBERED = ("TRACE", "DEBUG", "INFO", "WARN", "ERR", "OFF", "OFF")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since notebooks and test runners replace the stream.
        print(f"[{record.name}] [{record.levelname.lower()}] {self.format(record)}", file=sys.stderr)


logger = logging.getLogger("poptorch::python")
logger.addHandler(_Console())


def setLogLevel(level: Union[str, int]) -> None:
    name = _NUMBERED[level] if isinstance(level, int) and 0 <= level < len(_NUMBERED) else level
    if name not in _LEVELS:
        raise ValueError(f"Unknown log level {level!r}. Use one of {', '.join(_LEVELS)}, or a number from 0 to 6.")
    logger.setLevel(_LEVELS[str(name)])


setLogLevel(os.environ.get("POPTORCH_LOG_LEVEL", "WARN"))

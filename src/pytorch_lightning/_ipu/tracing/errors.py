"""Explains a failed trace in Lightning's terms."""

import os
import sysconfig
import traceback
from itertools import dropwhile
from typing import Iterable

from ...utilities.exceptions import MisconfigurationException

OWN_FOLDER = os.path.dirname(os.path.dirname(__file__))
_PACKAGES = {
    "lightning",
    "lightning_fabric",
    "lightning_utilities",
    "poptorch",
    "pytorch_lightning",
    "torch",
    "torchmetrics",
}
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"]


class Retrace(Exception):
    """The trace has taught us something that the program has to be built with."""


class NeedsValues(Exception):
    """Each backend would refuse this with an exception of its own."""


def is_trace_failure(error: Exception, poptorch_error: type) -> bool:
    """As opposed to an exception that the step would raise on a CPU too."""
    # PopTorch infers shapes with torch's meta kernels, whose exceptions it may pass on as they are.
    lacks_kernel = isinstance(error, NotImplementedError) and ("'Meta' backend" in str(error) or "'IPU'" in str(error))
    is_data_dependent = type(error).__name__ in ("DynamicOutputShapeException", "DataDependentOutputException")
    return isinstance(error, (NeedsValues, poptorch_error)) or lacks_kernel or is_data_dependent


def _is_users(frame: traceback.FrameSummary) -> bool:
    folder = os.path.dirname(frame.filename)
    if folder.startswith(OWN_FOLDER) or folder == _STANDARD_LIBRARY:
        return False
    return not any(part in _PACKAGES or part.startswith("poptorch_") for part in folder.split(os.sep)[-5:])


def _users_line(frames: Iterable[traceback.FrameSummary]) -> str:
    in_step = list(dropwhile(lambda frame: frame.name != "run_users_step", frames))
    frame = next(filter(_is_users, reversed(in_step)), None)
    return "" if frame is None else f"\n  at {frame.filename}:{frame.lineno}\n    {frame.line}"


def refusal(message: str) -> MisconfigurationException:
    """Names the user's line, if their step is running."""
    return MisconfigurationException(message + _users_line(traceback.extract_stack()))


def explain(error: BaseException, hook: str) -> MisconfigurationException:
    line = _users_line(traceback.extract_tb(error.__traceback__))
    batch_end = f"on_{hook.replace('training', 'train').replace('step', 'batch_end')}"
    advice = (
        "\nA step's Python runs once, on tensors that have shapes but no values, and `batch_idx` and `global_step` are"
        " such tensors too. So it cannot call `.item()`, branch on a tensor, or index with a mask. Use `torch.where`,"
        f" pass tensors to `self.log`, or return them and move that code to `{batch_end}`."
    )
    return MisconfigurationException(
        f"`{hook}` cannot be compiled for the IPU.{line}\nThe cause: {error}{advice if line else ''}"
    )

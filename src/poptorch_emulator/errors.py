"""PopTorch's exceptions, and the emulator's own warnings."""

import warnings


class Error(Exception):
    """What PopTorch raises. As there, it is no ``RuntimeError``."""

    def __init__(self, message: str = "", type: str = "poptorch_cpp_error", location: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.type = type
        self.location = location

    def __str__(self) -> str:
        return f"'{self.type}': {self.message}" + (f"\n  at {self.location}" if self.location else "")


class RecoverableError(Error):
    recovery_action = ""


class UnrecoverableError(Error):
    pass


class ConfigFileError(Exception):
    pass


class UnsupportedOperatorWarning(UserWarning):
    """The model has a form that PopTorch or PopART cannot handle, so it would not compile for an IPU."""


class DiffersFromTorchWarning(UserWarning):
    """PopTorch silently does something else here than torch would, and the emulator follows PopTorch."""


def warn_of_failure(location: str, what: str, way_out: str) -> None:
    warnings.warn(
        f"{location}: PopTorch {what}, so this model would not compile for an IPU. The emulator runs it all the same."
        f" {way_out}",
        UnsupportedOperatorWarning,
        stacklevel=2,
    )


def warn_of_difference(location: str, what: str, way_out: str) -> None:
    warnings.warn(f"{location}: PopTorch {what}. {way_out}", DiffersFromTorchWarning, stacklevel=2)


def createPoptorchError(msg: str) -> Error:
    return Error(msg, type="poptorch_py_error")


def not_emulated(what: str, why: str) -> Error:
    return createPoptorchError(f"The PopTorch emulator does not model {what}: {why}. This needs real PopTorch.")

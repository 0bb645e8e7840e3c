"""PopTorch's exceptions, and the emulator's own warnings."""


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
    """The step uses an operator that PopTorch cannot lower, so it would not compile for an IPU."""


class DiffersFromTorchWarning(UserWarning):
    """PopTorch silently does something else here than torch would, and the emulator follows PopTorch."""


def createPoptorchError(msg: str) -> Error:
    return Error(msg, type="poptorch_py_error")


def not_emulated(what: str, why: str) -> Error:
    return createPoptorchError(f"The PopTorch emulator does not model {what}: {why}. This needs real PopTorch.")

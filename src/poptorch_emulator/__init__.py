"""A strict emulator of PopTorch 3.3 and 3.4 on plain torch. It runs on the CPU and says nothing about IPU speed."""

from .errors import DiffersFromTorchWarning, UnsupportedOperatorWarning
from .switch import install
from .traffic import ProgramSize, Traffic, record, record_programs

__all__ = [
    "DiffersFromTorchWarning",
    "ProgramSize",
    "Traffic",
    "UnsupportedOperatorWarning",
    "install",
    "record",
    "record_programs",
]

"""A strict emulator of PopTorch 3.3 and 3.4 on plain torch. It runs on the CPU and says nothing about IPU speed."""

from .errors import DiffersFromTorchWarning, UnsupportedOperatorWarning
from .switch import install
from .traffic import Traffic, record

__all__ = ["DiffersFromTorchWarning", "Traffic", "UnsupportedOperatorWarning", "install", "record"]

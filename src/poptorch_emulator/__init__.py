"""A strict emulator of PopTorch 3.3 and 3.4 on plain torch. It runs on the CPU and says nothing about IPU speed."""

from .switch import install
from .traffic import Traffic, record

__all__ = ["Traffic", "install", "record"]

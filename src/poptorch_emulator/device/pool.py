"""The emulated machine's IPUs. Each process has its own."""

import os
import time
from typing import TYPE_CHECKING, Optional
from weakref import WeakKeyDictionary

from ..enums import ConnectionType
from ..errors import Error, createPoptorchError

if TYPE_CHECKING:
    from ..options import Options

MOST_IPUS_PER_PROCESS = 64
_holders: "WeakKeyDictionary[object, int]" = WeakKeyDictionary()


def integer_variable(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal():
        raise createPoptorchError(f"{name}={text!r} is not a whole number. Set it to one, or unset it.")
    return int(text)


def machine_size() -> int:
    return integer_variable("POPTORCH_EMULATOR_IPUS", 16)


def uses_ipu_model(options: Optional["Options"] = None) -> bool:
    if options is not None and options.exists("use_model"):
        return options.use_model
    return any(integer_variable(name, 0) for name in ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL"))


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Whether the emulated machine has a group of this many IPUs, busy or not."""
    fits = 0 < num_ipus <= min(machine_size(), MOST_IPUS_PER_PROCESS)
    return fits and num_ipus == _next_power_of_two(num_ipus) and not uses_ipu_model()


def ipuHardwareVersion() -> int:
    """-1 is PopTorch's answer for an architecture that it does not know."""
    assert ipuHardwareIsAvailable(), "No IPU hardware available on this system"
    return -1


def ipus_to_reserve(used: int, options: "Options") -> int:
    """An offline target has exactly the IPUs that are used."""
    if used > MOST_IPUS_PER_PROCESS:
        raise Error(f"Too many IPUs requested ({used}): one process can use {MOST_IPUS_PER_PROCESS}. Use PopRun.")
    if uses_ipu_model(options):
        if options.Distributed.numProcesses > 1:
            raise Error("The IPU Model cannot run in several processes. Switch it off.")
        return 0
    if options.connection_type == ConnectionType.Never:
        return used
    rounded = _next_power_of_two(used)
    if rounded != used and not options.auto_round_num_ipus:
        raise Error(
            f"The model specifies the use of {used} IPUs, but PopTorch reserves a power of 2, here {rounded}. Use"
            " that many, or set `poptorch.Options().autoRoundNumIPUs(True)`."
        )
    if rounded % options.replication_factor:
        raise Error(
            f"For replicated graphs, the number of IPUs must be divisible by the replication factor, but they are"
            f" {rounded} and {options.replication_factor}. Use a power of 2 as `replicationFactor`."
        )
    return rounded


def patience() -> int:
    """The seconds after which the emulator raises an error where the hardware would wait for ever."""
    return integer_variable("POPTORCH_EMULATOR_SYNC_TIMEOUT", 60)


def _free() -> int:
    return machine_size() - sum(list(_holders.values()))


def acquire(holder: object, ipus: int) -> None:
    waits = integer_variable("POPTORCH_WAIT_FOR_IPU", 0) and ipus <= machine_size()
    deadline = time.monotonic() + (patience() if waits else 0)
    while ipus > _free() and time.monotonic() < deadline:
        time.sleep(0.01)
    if ipus > _free():
        raise Error(
            f"Failed to acquire {ipus} IPU(s): {_free()} of the emulator's {machine_size()} are free. Detach or destroy"
            " another executor, or raise POPTORCH_EMULATOR_IPUS."
        )
    _holders[holder] = ipus


def release(holder: object) -> None:
    _holders.pop(holder, None)


def holds_ipus(holder: object) -> bool:
    return holder in _holders

"""Makes the device's random numbers follow torch's generator on the host, without drawing from it.

Each call of a program that uses random numbers is seeded from a position, which then moves on by one. The position is
kept in the host generator's own state. So ``torch.manual_seed`` starts it anew and ``fork_rng`` takes it back, while
the host's numbers, and with them the order of the data, stay what they are without a device.
"""

import hashlib
import struct
from typing import Any, Callable, Dict, Optional
from weakref import WeakKeyDictionary

import torch

from ...utilities.rank_zero import rank_zero_warn
from ..base.imports import import_poptorch

# The state ends with a spare float32 normal sample and whether it is valid. Seeding clears it, and no operator uses
# it: they all draw their normal samples in float64.
_SPARE = struct.Struct("=I?3x")
_POSITIONS = 2**30  # each has the bits of an ordinary float


def _digest(*numbers: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=7).digest(), "little")


def _stored_position() -> Optional[int]:
    """Returns the position in the host generator's state, or ``None`` if it has none since it was seeded."""
    position, is_valid = _SPARE.unpack_from(torch.get_rng_state().numpy(), -_SPARE.size)  # type: ignore[arg-type]
    return position if is_valid else None


def _store_position(position: Optional[int]) -> None:
    state = torch.get_rng_state()
    _SPARE.pack_into(state.numpy(), -_SPARE.size, position or 0, position is not None)  # type: ignore[arg-type]
    torch.set_rng_state(state)


def _position() -> int:
    position = _stored_position()
    return _digest(torch.initial_seed()) % _POSITIONS if position is None else position


class RandomStream:
    """Seeds the executors of one run."""

    def __init__(self, broadcast: Optional[Callable[[int], int]]) -> None:
        """Begins the stream. With several processes, ``broadcast`` returns the first one's number."""
        self._broadcast = broadcast
        self._draws: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # whether each executor uses random numbers
        self._has_drawn = False
        self._position_before = _stored_position()
        self._adopted: Optional[int] = None  # the position that has come from a checkpoint or from the first process
        #: Some checkpoints hold the device's own state and no position. Training goes on from it until a new seed.
        self._device_state: Dict[str, Any] = {}
        self._agree()

    def _agree(self) -> None:
        """Adopts the first process's position, since replicas that round stochastically need one seed."""
        if self._broadcast is not None:
            self._adopt(self._broadcast(_position()))

    def _adopt(self, position: int) -> None:
        if _stored_position() is None:
            self._position_before = None
        self._adopted = position
        _store_position(position)

    @property
    def is_repeatable(self) -> bool:
        """Tells whether each call has a seed of its own, so that it can be made again."""
        return not self._device_state

    def before_call(self, executor: Any, training: bool) -> Optional[int]:
        """Seeds the executor, and returns the seed, or ``None`` if it has set none."""
        if self._device_state and _stored_position() is None:
            self._device_state = {}
        if training:
            self._agree()
        seed = None if training and self._device_state else self.next_seed(executor)
        if seed is not None:
            executor.rng_state = [seed]  # 8 bytes. The generators' whole state, which it determines, is megabytes
        return seed

    def next_seed(self, executor: Any) -> Optional[int]:
        """Returns the seed for the executor's next call, or ``None`` if it is known to use no random numbers."""
        if not self._draws.get(executor, True):
            return None
        return _digest(_position(), executor.options.exists("random_seed") and executor.options.random_seed)

    def after_call(self, executor: Any) -> None:
        """Moves the position on, if the executor uses random numbers."""
        if executor not in self._draws:  # once it has run, a program without random numbers reports the seed 0
            self._draws[executor] = executor.rng_state[0] != 0
        if self._draws[executor]:
            self._has_drawn = True
            _store_position((_position() + 1) % _POSITIONS)

    def state_dict(self) -> Dict[str, Any]:
        return {"random_position": _position(), **self._device_state}

    def load_state_dict(self, saved: Dict[str, Any]) -> None:
        self._device_state = {key: saved[key] for key in ("seed", "rng_state") if "seed" in saved}
        if "random_position" in saved:
            self._adopt(int(saved["random_position"]) % _POSITIONS)
        elif self._device_state:
            self._adopt(_digest(saved["seed"], saved["rng_state"].tolist()) % _POSITIONS)

    def send_device_state(self, executor: Any) -> None:
        """Gives the executor the generator state from a checkpoint that holds one."""
        if not self._device_state:
            return
        seed = int(self._device_state["seed"])
        try:
            executor.rng_state = [seed, *self._device_state["rng_state"].tolist()]
        except import_poptorch().Error:
            executor.rng_state = [seed]
            rank_zero_warn(
                "The saved random state is that of another kind or number of IPUs. Training goes on from its seed, so"
                " dropout masks differ from those of an uninterrupted run."
            )

    def fetch_device_state(self, executor: Any) -> None:
        """Reads the executor's generator state, as long as training goes on from such a checkpoint."""
        if self._device_state:
            seed, *state = executor.rng_state  # the seed may not fit an int64
            self._device_state = {"seed": str(seed), "rng_state": torch.tensor(state, dtype=torch.int64)}

    def close(self) -> None:
        """Restores the host generator's position if the run has drawn nothing, so that it leaves no trace."""
        if not self._has_drawn and self._adopted is not None and _stored_position() == self._adopted:
            _store_position(self._position_before)

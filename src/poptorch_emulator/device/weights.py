"""The device's own copy of the parameters and buffers, and its exchange with the host's."""

from typing import Dict, Iterator, List, Optional, Sequence

from torch import Tensor

from ..errors import Error
from .dtypes import device_copy
from .half import copy_rounded
from .lowering import Lowered
from .native import native


class DeviceWeights:
    """Replicas share every tensor, except those that the program changes in place."""

    def __init__(
        self, lowered: Lowered, host: Dict[str, Tensor], wide: Dict[str, Tensor], replicas: int, keeps_upload: bool
    ) -> None:
        """``keeps_upload`` tells whether the device can be ahead of the last pull without the executor knowing it."""
        graph = lowered.graph
        written = graph.written_storages()
        read = {value for node in graph.nodes for value in node.reads}.union(graph.outputs)
        own = {name for name, value in graph.weights.items() if value.storage in written} - set(lowered.trained)
        self.used = [name for name, value in graph.weights.items() if value in read or name in wide]
        first = {name: device_copy(host[name]) for name in graph.weights}
        self.of_replica: List[Dict[str, Tensor]] = [
            {name: tensor.clone() if replica and name in own else tensor for name, tensor in first.items()}
            for replica in range(replicas)
        ]
        self._wide = wide
        for name, copy in wide.items():
            copy_rounded(copy, first[name])
        # What the last pull or push carried. PopART sends it again whenever an optimizer's state is written.
        self._upload = {name: first[name].clone() for name in self.used} if keeps_upload and lowered.trained else {}

    def tensors(self) -> Iterator[Tensor]:
        """Yields all that the next push of the weights overwrites, or that no program reads."""
        yield from (tensor for weights in self.of_replica for tensor in weights.values())
        yield from (*self._wide.values(), *self._upload.values())

    @native
    def pull(self, host: Dict[str, Tensor]) -> None:
        """Takes replica 0's copy."""
        for name in self.used:
            self._host_tensor(host, name).copy_(self.of_replica[0][name])
            self._remember(name)

    def push(self, host: Dict[str, Tensor], names: Optional[Sequence[str]] = None) -> None:
        for name in self.used if names is None else names:
            self._send(name, self._host_tensor(host, name))
            self._remember(name)

    def reset_to_upload(self) -> None:
        """Without a kept upload, the weights have been pulled since the last call, and so replica 0 has its values."""
        for name in self.used:
            self._send(name, self._upload.get(name, self.of_replica[0][name]))

    def _send(self, name: str, source: Tensor) -> None:
        for target in {id(weights[name]): weights[name] for weights in self.of_replica}.values():
            target.copy_(source)
        if name in self._wide:
            copy_rounded(self._wide[name], source)

    def _remember(self, name: str) -> None:
        if name in self._upload:
            self._upload[name].copy_(self.of_replica[0][name])

    def _host_tensor(self, host: Dict[str, Tensor], name: str) -> Tensor:
        tensor, own = host.get(name), self.of_replica[0][name]
        if tensor is None or (tensor.shape, tensor.dtype) != (own.shape, own.dtype):
            raise Error(
                f"The model no longer has the {own.dtype} weight {name} of shape {tuple(own.shape)} that it was"
                " compiled with. Build a new executor after renaming, reshaping or casting a parameter or buffer."
            )
        return tensor.data

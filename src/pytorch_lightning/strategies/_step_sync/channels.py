"""Gives every process a short message from each of the others.

A channel is on the host and apart from the user's process groups, so an exchange never waits for a GPU, and never pairs
with a collective of the user's.
"""

import os
import socket
import tempfile
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import List, Optional, Protocol

import torch
import torch.distributed as dist

from .replicas import gather

_RANK_BYTES = 4


class Channel(Protocol):
    """A connection between all processes of a fit. `open_channel` makes it."""

    def exchange(self, message: bytes) -> bytes:
        """Returns the messages of all processes, joined in the order of their ranks. All must have the same length."""

    def close(self) -> None: ...


def open_channel(message_bytes: int, timeout: timedelta) -> Channel:
    """Returns the fastest channel that all processes can use. All of them must call this."""
    sockets = _connect_on_one_host(timeout)
    return GlooChannel(message_bytes, timeout) if sockets is None else SocketChannel(sockets)


class GlooChannel:
    """A channel between hosts, through a process group of its own."""

    def __init__(self, message_bytes: int, timeout: timedelta) -> None:
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        # These tensors outlive the group, which in torch 2.0 deadlocks if it ends while its thread frees a tensor.
        self._own_row = torch.empty(message_bytes, dtype=torch.uint8, device="cpu")
        self._table = self._own_row.repeat(dist.get_world_size(), 1)
        self._rows = list(self._table)

    def exchange(self, message: bytes) -> bytes:
        self._own_row.copy_(torch.tensor(list(message), dtype=torch.uint8, device="cpu"))
        dist.all_gather(self._rows, self._own_row, group=self._group)
        return bytes(self._table.flatten().tolist())

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group(self._group)
        del self._group


class SocketChannel:
    """A channel within one host, through rank 0. It spares gloo's threads, which take far longer than the message."""

    def __init__(self, sockets: List[socket.socket]) -> None:
        """Rank 0 has a socket for each other rank, in their order, and they have one for rank 0."""
        self._sockets = sockets
        self._rank, self._count = dist.get_rank(), dist.get_world_size()

    def exchange(self, message: bytes) -> bytes:
        if self._rank > 0:
            self._sockets[0].sendall(message)
            return _receive(self._sockets[0], len(message) * self._count)
        messages = message + b"".join(_receive(peer, len(message)) for peer in self._sockets)
        for peer in self._sockets:
            peer.sendall(messages)
        return messages

    def close(self) -> None:
        for peer in self._sockets:
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)  # a forked loader worker would keep it open
            peer.close()


def _receive(peer: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        part = peer.recv(size - len(received))
        if not part:
            raise ConnectionError("another process has left the fit")
        received += part
    return received


def _connect_on_one_host(timeout: timedelta) -> Optional[List[socket.socket]]:
    """Returns the sockets of a :class:`SocketChannel`, or ``None`` in all processes if any cannot reach rank 0."""
    rank, count = dist.get_rank(), dist.get_world_size()
    with ExitStack() as cleanup:
        own_socket, path = None, None
        with suppress(OSError, AttributeError):  # Windows has no such sockets
            own_socket = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            own_socket.settimeout(timeout.total_seconds())
            if rank == 0:
                file = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "turns")
                own_socket.bind(file)
                own_socket.listen(count)
                path = file
        path = gather(path)[0]
        is_connected = own_socket is not None and path is not None and (rank == 0 or own_socket.connect_ex(path) == 0)
        if not all(gather(is_connected)):
            return None
        assert own_socket is not None
        if rank > 0:
            own_socket.sendall(rank.to_bytes(_RANK_BYTES, "little"))
            return [own_socket.dup()]
        peers = [own_socket.accept()[0] for _ in range(1, count)]
        for peer in peers:
            peer.settimeout(timeout.total_seconds())
        return sorted(peers, key=lambda peer: int.from_bytes(_receive(peer, _RANK_BYTES), "little"))

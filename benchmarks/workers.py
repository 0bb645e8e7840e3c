"""Long-lived processes that run functions on request, so that different Lightnings can take turns."""

import logging
import os
import pickle
import subprocess
import sys
import traceback
import warnings
from pathlib import Path
from typing import IO, Any, Callable, Dict, Iterator, List, Mapping, Optional

from .peers import Peer, PeerUnavailable, last_line
from .timing import interleave

_REPORTED, _RETURNED, _RAISED = range(3)


def _send(stream: IO[bytes], message: Any) -> None:
    pickle.dump(message, stream)
    stream.flush()


class Worker:
    """A process with the installed Lightning and our strategy, or with a peer."""

    def __init__(self, peer: Optional[Peer] = None) -> None:
        self._peer = peer
        start = f"import poptorch_emulator; poptorch_emulator.install(); import {__name__}; {__name__}.serve()"
        self._process = subprocess.Popen(
            [sys.executable, "-c", start],
            cwd=Path(__file__).parent.parent,
            env={**os.environ, **(peer.environment() if peer else {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._is_checked = peer is None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: Any) -> None:
        self._process.kill()
        self._process.communicate()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        self._request(function, args, reports=False)
        return self._receive()[1]

    def stream(self, function: Callable[..., Any], *args: Any) -> Iterator[Any]:
        """Yields what ``function(*args, report)`` reports. It sleeps in ``report`` until the next value is wanted."""
        self._request(function, args, reports=True)
        kind, value = self._receive()
        while kind == _REPORTED:
            yield value
            _send(self._process.stdin, None)
            kind, value = self._receive()

    def _request(self, function: Callable[..., Any], args: Any, reports: bool) -> None:
        if not self._is_checked:
            self._is_checked = True
            found = self.run(_lightning_version)
            if found != self._peer.version:
                raise PeerUnavailable(f"Lightning {found} was imported in place of {self._peer.version}")
        _send(self._process.stdin, (pickle.dumps((function, args)), reports))

    def _receive(self) -> Any:
        try:
            kind, value = pickle.load(self._process.stdout)
        except EOFError:
            kind, value = _RAISED, f"the process ended with status {self._process.wait()}"
        if kind != _RAISED:
            return kind, value
        if self._peer is None:
            raise RuntimeError(f"A benchmark's process failed:\n{value}")
        raise PeerUnavailable(f"Lightning {self._peer.version} does not run on this stack: {last_line(value)}")


def take_turns(streams: Mapping[str, Iterator[float]], rounds: int) -> Dict[str, List[float]]:
    """Interleaves loops that are all under way, and then lets them end."""
    values = interleave({name: stream.__next__ for name, stream in streams.items()}, rounds)
    for name, stream in streams.items():
        if list(stream):
            raise RuntimeError(f"{name} called the device more often than it had steps.")
    return values


def _lightning_version() -> str:
    import pytorch_lightning

    return pytorch_lightning.__version__


def serve() -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not land among the replies
    logging.disable(logging.WARNING)
    warnings.showwarning = lambda *args, **kwargs: None  # raised as usual, but not shown

    def report(value: Any) -> None:
        _send(replies, (_REPORTED, value))
        pickle.load(requests)

    while requests.peek(1):
        call, reports = pickle.load(requests)
        try:
            function, args = pickle.loads(call)  # imports Lightning, which a peer may not survive
            _send(replies, (_RETURNED, function(*args, report) if reports else function(*args)))
        except Exception:
            _send(replies, (_RAISED, traceback.format_exc()))

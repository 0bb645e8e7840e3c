"""`serialized_cross_entropy` against full logits on the CPU, in float32: peak memory and time, backward included.

Each measurement has a fresh process with one thread and the default allocator, and the two losses take turns. Added
memory is the rise in peak resident size once the inputs exist, so it includes their gradients. Linux only.
"""

import argparse
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import List, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ipu.nn import serialized_cross_entropy

GROWTH = 10


class Measurement(NamedTuple):
    added_mib: float
    seconds: float
    loss: float


def full_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight), target)


def status_mib(field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def measure(serialized: bool, tokens: int, args: argparse.Namespace) -> Measurement:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    loss_of = partial(serialized_cross_entropy, chunk_size=args.chunk_size) if serialized else full_cross_entropy
    # A tiny problem first, so that loading the kernels counts against neither.
    loss_of(torch.ones(8, 8, requires_grad=True), torch.ones(8, 8, requires_grad=True), torch.arange(8)).backward()
    hidden = torch.randn(tokens, args.hidden_size, requires_grad=True)
    weight = torch.empty(args.vocabulary, args.hidden_size).normal_(std=0.02).requires_grad_()
    target = torch.randint(args.vocabulary, (tokens,))

    resident, started = status_mib("VmRSS"), time.perf_counter()
    loss = loss_of(hidden, weight, target)
    loss.backward()
    return Measurement(status_mib("VmHWM") - resident, time.perf_counter() - started, loss.item())


def in_fresh_process(serialized: bool, tokens: int, args: argparse.Namespace) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, serialized, tokens, args).result()


def spread(values: List[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--hidden-size", type=int, default=256)
    parser.add_argument("--vocabulary", type=int, default=30_000)
    parser.add_argument("--chunk-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    rounds = [[in_fresh_process(flag, args.tokens, args) for flag in (False, True)] for _ in range(args.rounds)]
    full, ours = (Measurement(*map(statistics.median, zip(*runs))) for runs in zip(*rounds))
    print(f"torch {torch.__version__}, {vars(args)}")
    for name, result in (("full logits", full), ("serialized", ours)):
        print(f"{name:11}: {result.added_mib:6.1f} MiB added, {result.seconds:.2f} s, loss {result.loss:.6f}")
    print(f"memory: {spread([a.added_mib / b.added_mib for a, b in rounds])} times less (target: at least 6)")
    print(f"time: {spread([b.seconds / a.seconds for a, b in rounds])} times as long (target: at most 1.5)")

    longer = in_fresh_process(True, GROWTH * args.tokens, args)
    states_mib = (GROWTH - 1) * args.tokens * args.hidden_size * 4 / 2**20
    print(
        f"at {GROWTH} times the tokens: {longer.added_mib:.1f} MiB added, {longer.added_mib - ours.added_mib:.1f} more."
        f" The further hidden states, which are inputs, take {states_mib:.1f} MiB, and so does their gradient"
    )


if __name__ == "__main__":
    main()

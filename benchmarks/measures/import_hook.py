"""What the import hook adds to every interpreter's start, and to importing Lightning.

Processes vary by more than the hook costs, so the figures with a target time the hook's own code directly.
"""

import resource
import site
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Iterator, List

from ..results import HOST, Result, at_most, medians
from ..timing import interleave, ratios

# Run under -S, it does what `site` does, but holds our `.pth` file back, to run its line by hand or not at all.
_START = """
import site, sys, time
add_package, held_back = site.addpackage, []
def add_others(folder, name, known):
    if name != "lightning_ipu.pth":
        return add_package(folder, name, known)
    held_back.append(folder + "/" + name)
site.addpackage = add_others
site.main()
with open(held_back[0], "rb") as file:
    line = file.read()
started = time.process_time()
if sys.argv[1] == "with":
    exec(line)
print(time.process_time() - started)
assert ("lightning_ipu" in sys.modules) == (sys.argv[1] == "with")
"""

# The hook's share includes part of the cost of timing it, so it errs on the high side.
_IMPORT_LIGHTNING = """
import time
import lightning_ipu as hook
ours, depth = 0.0, 0
def timed(function):
    def run(*args):
        global ours, depth
        depth += 1
        started = time.process_time()
        try:
            return function(*args)
        finally:
            depth -= 1
            ours += 0 if depth else time.process_time() - started
    return run
hook._register, hook._Finder.find_spec = timed(hook._register), timed(hook._Finder.find_spec)
started = time.process_time()
import pytorch_lightning
print(ours, time.process_time() - started)
assert "ipu" in pytorch_lightning.accelerators.AcceleratorRegistry
"""


def _printed_by(*arguments: str) -> List[float]:
    output = subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE).stdout
    return [float(word) for word in output.split()]


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _start(mode: str) -> List[float]:
    before = _children_seconds()
    (in_hook,) = _printed_by("-S", "-c", _START, mode)
    return [in_hook, _children_seconds() - before]


def measure(quick: bool) -> Iterator[Result]:
    label = "Import hook, per interpreter start"
    if any(Path(folder, "lightning_ipu.pth").exists() for folder in [*site.getsitepackages(), site.USER_SITE]):
        _start("with")  # writes the bytecode
        starts = interleave({mode: partial(_start, mode) for mode in ("with", "without")}, 10 if quick else 60)
        yield Result(label, HOST, [in_hook * 1e3 for in_hook, _ in starts["with"]], at_most(1), unit="ms")
        whole = {mode: [process for _, process in rounds] for mode, rounds in starts.items()}
        values = ratios(whole["with"], whole["without"])
        yield Result("Whole interpreter start, with the hook / without", HOST, values, note=medians(whole, "ms", 1e3))
    else:
        yield Result(label, HOST, [], at_most(1), "lightning_ipu.pth is not installed in this environment", "ms")

    ours, whole_import = zip(*(_printed_by("-c", _IMPORT_LIGHTNING) for _ in range(1 if quick else 3)))
    note = medians({"the hook": ours, "`import pytorch_lightning`, torch included,": whole_import}, "ms", 1e3)
    shares = [100 * share for share in ratios(ours, whole_import)]
    yield Result("Import hook, share of importing Lightning", HOST, shares, at_most(2), note, "%")

"""Prints and saves a run's results."""

import json
import os
import platform
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Dict, List, NamedTuple

from .results import EMULATOR, Result, Target, number


class Run(NamedTuple):
    setup: Dict[str, str]
    quick: bool
    results: List[Result]


def describe_setup() -> Dict[str, str]:
    processor = platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return {
        "stack": f"Python {platform.python_version()}, torch {version('torch')}, "
        f"Lightning {version('pytorch-lightning')}",
        "machine": f"{processor}, {os.cpu_count()} cores, {platform.system()}, load {os.getloadavg()[0]:.1f}",
    }


def print_header(run: Run) -> None:
    print(*run.setup.values(), sep="\n")
    print("Everything runs on the emulator, with one thread. Figures are the median (min-max) of the rounds.")
    if run.quick:
        print("This is a quick run, with too few rounds to quote.")


def describe_value(result: Result) -> str:
    return f"{number(result.median)}{'' if result.unit == 'x' else ' '}{result.unit}".rstrip()


def describe_target(target: Target) -> str:
    return f"{'<=' if target.is_upper else '>='} {target.bound:.3g}"


def _verdict(result: Result) -> str:
    if result.target is None or not result.values:
        return ""
    return "met" if result.target.is_met_by(result.median) else "MISSED"


def print_result(result: Result) -> None:
    figure = describe_value(result) if result.values else "not measured"
    if len(set(result.values)) > 1:
        figure += f" ({number(min(result.values))}-{number(max(result.values))})"
    target = "" if result.target is None else f"target {describe_target(result.target)}"
    scope = "emulator only" if result.scope == EMULATOR else ""
    print(f"  {result.label:<66} {figure:<24} {target:<15} {_verdict(result):<7}{scope}".rstrip(), flush=True)
    if result.note:
        print(f"      {result.note}", flush=True)


def print_summary(run: Run) -> None:
    verdicts = [_verdict(result) for result in run.results if result.target is not None]
    print(
        f"\nTargets: {verdicts.count('met')} met, {verdicts.count('MISSED')} missed, {verdicts.count('')} not measured"
    )


def save(run: Run, path: Path) -> None:
    results = [{**result._asdict(), "target": result.target and result.target._asdict()} for result in run.results]
    path.write_text(json.dumps({**run._asdict(), "results": results}, indent=1) + "\n")

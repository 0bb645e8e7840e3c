"""Measures the IPU strategy on the emulator, and prints each figure beside its target."""

import argparse
import os
import time
from importlib import import_module
from pathlib import Path

from . import report

MEASURES = ("pod", "host_time", "traffic", "fit", "float16", "import_hook", "growth")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MEASURES)}; by default all")
    parser.add_argument("--quick", action="store_true", help="fewer rounds of the same work")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in MEASURES:
            parser.error(f"there is no measure {name!r}; choose from {', '.join(MEASURES)}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ.update(POPTORCH_EMULATOR="1", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or imports would be timed with their compilation
    run = report.Run(report.describe_setup(), arguments.quick, [])
    report.print_header(run)
    for name in arguments.names or MEASURES:
        started = time.perf_counter()
        module = import_module(f"{__package__}.measures.{name}")
        print(f"\n{name}: {module.__doc__.splitlines()[0]}", flush=True)
        for result in module.measure(arguments.quick):
            report.print_result(result)
            run.results.append(result)
        print(f"  took {time.perf_counter() - started:.0f} s", flush=True)
        if arguments.json:
            report.save(run, arguments.json)
    report.print_summary(run)


if __name__ == "__main__":
    main()

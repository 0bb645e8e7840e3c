"""``python -m lightning_ipu doctor``"""

import argparse
import sys
from typing import Optional, Sequence

from . import doctor


def main(arguments: Optional[Sequence[str]] = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m lightning_ipu", description="IPU support for PyTorch Lightning.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say what is installed, what is active and what is wrong")
    parser.parse_args(arguments)
    return 1 if doctor.report() else 0


if __name__ == "__main__":
    sys.exit(main())

"""Writes this project as a `git am` series for Lightning's master. See docs/upstreaming.md."""

import argparse
import sys
from pathlib import Path

from patch_export import ExportError
from patch_export.export import export


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream", type=Path, help="a clone of Lightning; its HEAD is read, and nothing is changed")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the patches")
    parser.add_argument("--pull-request", type=int, metavar="NUMBER", help="for the links in the changelog")
    arguments = parser.parse_args()
    try:
        patches = export(arguments.upstream.resolve(), arguments.out.resolve(), arguments.pull_request)
    except ExportError as error:
        sys.exit(f"error: {error}")
    print(*patches, sep="\n")


if __name__ == "__main__":
    main()

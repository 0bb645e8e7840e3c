#!/usr/bin/env bash
# Usage: tools/write_pins.sh current|hardware
# Writes down the version of every package that is installed for that stack, the libraries' suite included.
set -euo pipefail
cd "$(dirname "$0")/.."

versions=$(tools/with_stack.sh "$1" --libraries python -m pip freeze --all --exclude-editable)
{
  echo "# Written by tools/write_pins.sh. docs/contributing.md says how to move to newer versions."
  sed 's/+cpu$//' <<<"$versions"
} >"requirements/pins-$1.txt"
